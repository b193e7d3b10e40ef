"""The tuning pipeline: source, scenario, fixed gains, gain table and selection."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from plants.errors import InputError, require_integer, require_number
from plants.processes.linear import LinearProcess
from qcontrol.options import accept_options
from qcontrol.parallel import get_worker_count, run_in_background
from qcontrol.pid.controller import (
    UNLIMITED,
    Controller,
    TuningConditions,
    Units,
    validate_fault_options,
)
from qcontrol.pid.gain_table import GainTable
from qcontrol.pid.gains import Gains
from qcontrol.pid.simulation.closed_loop import Nonidealities
from qcontrol.pid.tuning import fixed_search, gain_learning
from qcontrol.pid.tuning.gain_task import GainTask
from qcontrol.pid.tuning.options import TuneOptions
from qcontrol.pid.tuning.result import TuneResult
from qcontrol.pid.tuning.scenario import OVERSHOOT_TOLERANCE, Scenario
from qcontrol.pid.tuning.scenario_design import design_scenario, tune_simc_baseline
from qcontrol.pid.tuning.selection import ControllerSelection, select_controller
from qcontrol.pid.tuning.sources import Source, load_source

MAX_EFFORT = 1000


@accept_options(TuneOptions)
def tune(options: TuneOptions) -> TuneResult:
    """Optimize a robust fixed PID, learn a gain table for it, and recommend one of the two.

    Pass exactly one of `log`, `plant`, or `num` with `den`.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    TuneResult

    Examples
    --------
    >>> result = tune(num=[1], den=[2, 1], delay=1, dt=0.5, effort=0.01, progress=False)
    >>> result.robustness.ms <= 1.6, result.cost["fixed"] < result.cost["simc"]
    (True, True)
    """
    _validate_options(options)
    rate_limit = math.inf if options.rate_limit is None else options.rate_limit
    hardware = Nonidealities(rate_limit, options.dead_band, options.resolution)
    source = load_source(options)
    limits = source.conditions.limits or UNLIMITED
    validate_fault_options(options.fault_timeout, options.fault_output, limits)
    scenario = design_scenario(
        source.models,
        source.conditions,
        movement_weight=options.movement_weight,
        filter_time=options.filter_time,
        overshoot=options.overshoot,
        hardware=hardware,
    )
    # Independent streams keep the training, validation and test episodes separate.
    streams = np.random.default_rng(require_integer("seed", options.seed)).spawn(6)
    fixed_rng, clamped_rng, schedule_rng, training_rng, validation_rng, test_rng = streams

    structure = fixed_search.PidStructure(options.derivative, options.setpoint_weight)
    gains = fixed_search.optimize_fixed_pid(scenario, options.ms, fixed_rng, structure)
    overshoot = scenario.measure_overshoot(gains)
    if overshoot > scenario.overshoot_limit + OVERSHOOT_TOLERANCE:
        raise InputError(
            f"No PID meets `overshoot={options.overshoot:g}`: the lowest overshoot found is "
            f"{overshoot:.1%}. Raise `overshoot`."
        )
    is_nonlinear = not isinstance(scenario.process, LinearProcess)

    def optimize_baselines() -> tuple[Gains | None, tuple[Gains, GainTable] | None]:
        arguments = scenario, options.ms
        return (
            fixed_search.optimize_clamped_pid(*arguments, clamped_rng, structure),
            fixed_search.optimize_gain_schedule(*arguments, schedule_rng, structure, gains)
            if is_nonlinear
            else None,
        )

    # These searches are sequential, and training releases the GIL, so they run at the same time.
    is_concurrent = get_worker_count(options.workers) > 1
    get_baselines = run_in_background(optimize_baselines) if is_concurrent else optimize_baselines
    # A fitted nonlinear model steps about half as fast.
    effort = options.effort / (2 if is_nonlinear and source.fit else 1)
    training = _train_gain_table(scenario, gains, effort, options, training_rng, validation_rng)
    clamped_gains, schedule = get_baselines()
    build_controller = functools.partial(_build_controller, options, source, scenario)
    controllers = {
        "simc": build_controller(None, tune_simc_baseline(scenario)),
        "fixed": build_controller(clamped_gains, gains),
    }
    if schedule:
        controllers["scheduled"] = build_controller(clamped_gains, *schedule)
    controllers["adaptive"] = build_controller(clamped_gains, gains, training.selected.table)
    selection = select_controller(scenario, controllers, test_rng)
    return TuneResult(
        controllers,
        selection,
        scenario.frequency_response.compute_robustness(gains),
        options.ms,
        scenario,
        training.checkpoints,
        source.fit,
        [*source.notes, *_list_assumptions(source, scenario), *_list_warnings(selection)],
    )


def _validate_options(options: TuneOptions) -> None:
    if not options.ms > 1:
        raise InputError(
            f"`ms` must be above 1, as the Ms of every sampled loop is; got {options.ms:g}. "
            "Use 1.2 for a very robust loop, and up to 2 for a fast one."
        )
    require_number("effort", options.effort, above=0, at_most=MAX_EFFORT)
    if options.textbook and options.auto_grid:
        raise InputError("`auto_grid` cannot be combined with `textbook`, which has its own grid.")


def _build_controller(
    options: TuneOptions,
    source: Source,
    scenario: Scenario,
    clamped_gains: Gains | None,
    gains: Gains,
    table: GainTable | None = None,
) -> Controller:
    conditions = source.conditions
    units = Units(conditions.time_unit, conditions.input_unit, conditions.output_unit)
    low, high = scenario.setpoints
    has_time_unit = bool(source.fit and source.fit.log.time_unit)
    tuned_for = TuningConditions((float(low), float(high)), has_time_unit)
    return Controller(
        gains,
        scenario.dt,
        scenario.limits,
        table,
        units,
        clamped_gains,
        tuned_for,
        fault_timeout=options.fault_timeout,
        fault_output=options.fault_output,
        poor_fit_reasons=source.poor_fit_reasons,
    )


def _train_gain_table(
    scenario: Scenario,
    gains: Gains,
    effort: float,
    options: TuneOptions,
    training_rng: np.random.Generator,
    validation_rng: np.random.Generator,
) -> gain_learning.GainTrainingResult:
    task = GainTask(scenario, gains, training_rng, is_stepwise=options.textbook)
    default_budget = gain_learning.get_default_step_budget(scenario)
    step_budget = math.ceil(effort * default_budget / (3 if options.textbook else 1))
    initial_actions = None
    if options.auto_grid:
        step_budget = math.ceil(step_budget / 2)
        grid, initial_actions = gain_learning.learn_grid(
            task, validation_rng, step_budget, options.workers
        )
        task = GainTask(scenario, gains, training_rng, grid=grid)
    return gain_learning.learn_table(
        task,
        validation_rng,
        step_budget,
        initial_actions=initial_actions,
        workers=options.workers,
        progress=options.progress,
    )


def _list_warnings(selection: ControllerSelection) -> Iterator[str]:
    if (test := selection.stability_tests[selection.recommended]).limit_cycle_count:
        yield (
            f"The recommended controller has a limit cycle in {test.limit_cycle_count} of "
            f"{test.run_count} long runs, of up to {test.max_amplitude:.3g} peak to peak. "
            "Try a lower `ms`."
        )


def _list_assumptions(source: Source, scenario: Scenario) -> Iterator[str]:
    conditions = source.conditions
    if conditions.limits is None:
        yield "The output is not limited. Set the actuator's range with `limits=(LO, HI)`."
    if conditions.setpoints is None:
        low, high = scenario.setpoints
        yield (
            f"Tuned for setpoints from {low:.4g} to {high:.4g}. Set them with `setpoints=(LO, HI)`."
        )
    if conditions.noise is None:
        yield f"The assumed measurement noise is {scenario.noise:.3g}. Set it with `noise=SD`."
    if not any(model.dead_time or len(model.a) > 1 for model in scenario.linearizations):
        yield (
            "The model has no dead time or second lag, so only the sample period and the noise "
            "limit the gains. Check that the real loop is as fast."
        )
