"""The terminal summary and the HTML report of a tuning."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from plants.errors import InputError
from plants.processes.linear import LinearProcess
from qcontrol.pid import rules
from qcontrol.pid.controller import Units
from qcontrol.pid.gains import Gains
from qcontrol.pid.stability import FrequencyResponse
from qcontrol.pid.tuning import plots
from qcontrol.pid.tuning.data import TuningData
from qcontrol.pid.tuning.gain_learning import MIN_SAMPLES
from qcontrol.pid.tuning.plots import LABELS, format_label
from qcontrol.pid.tuning.scenario import MAX_LOAD_FRACTION, MAX_MODEL_ERROR, STRESS_CORNERS
from qcontrol.pid.tuning.selection import MAX_STRESS_RATIO
from qcontrol.pid.tuning.stability_check import (
    MAX_MISMATCH_FACTOR,
    StabilityTestResult,
    compute_settling_band,
)
from qcontrol.reporting.page import Block, Bullets, Callout, Details, Heading, Table
from qcontrol.reporting.text import format_table, format_value

_RULES: dict[str, Callable[[LinearProcess, float], Gains]] = {
    "Ziegler-Nichols, step": rules.ziegler_nichols,
    "Ziegler-Nichols, ultimate": rules.ziegler_nichols_ultimate,
    "Cohen-Coon": rules.cohen_coon,
    "SIMC PI": rules.simc,
    "AMIGO PID": rules.amigo,
    "Lambda PI": rules.lambda_tuning,
}


def format_summary(result: TuningData) -> str:
    """Format the model, the gains, the comparison and the recommendation for a terminal."""
    fit, gains = result.fit, result.fixed.gains
    process = f"Process: {fit.model.formula() if fit else result.scenario.process.name}"
    if fit:
        process += f"  (RMSE {fit.model.rmse:.3g})"
    settings = [f"setpoint weight {gains.setpoint_weight:.2f}"]
    if gains.kd:
        settings.append(f"derivative filter {_format_time(gains.filter_time, result)}")
    settings.append(f"sample time {_format_time(result.scenario.dt, result)}")
    comparison: list[list[object]] = [["", "cost", "vs fixed", "stressed", "movement", "overshoot"]]
    for name, label in LABELS.items():
        if metrics := result.selection.performance.get(name):
            ratios = f"{metrics.cost_ratio.value:.2f}", f"{metrics.worst_stress_ratio:.2f}"
            overshoot = f"{metrics.overshoot:.0%}"
            comparison.append([label, metrics.cost.value, *ratios, metrics.movement, overshoot])
    legend = (
        f"{_describe_cost(result)} Stressed is the worst ratio to the fixed PID under large model "
        f"mismatch. {_describe_simc(result)}"
    )
    warning = result.controller.poor_fit_warning
    return "\n".join(
        [
            *([textwrap.fill(warning, 88), ""] if warning else []),
            process,
            "",
            f"Fixed PID, {_format_robustness(result)}",
            *format_table(_build_gain_rows(result), align_right=False, indent=2),
            f"  {', '.join(settings)}",
            textwrap.fill(
                _describe_fault_response(result), 88, initial_indent="  ", subsequent_indent="  "
            ),
            "",
            *format_table(comparison),
            *textwrap.wrap(legend, 88),
            "",
            textwrap.fill(f"Recommended: {result.recommended}. {result.selection.reason}", 88),
        ]
    )


def build_page(result: TuningData) -> list[Block]:
    """Return the blocks of report.html."""
    choice = "the learned table" if result.recommended == "adaptive" else "the fixed PID"
    blocks: list[Block] = [
        Callout(f"Use {choice}", result.selection.reason),
        _describe_deployment(result),
    ]
    if warning := result.controller.poor_fit_warning:
        blocks.insert(0, Callout("The model fits the log poorly", warning, warning=True))
    blocks += _build_gains_section(result)
    if result.notes:
        blocks += [Heading("Assumptions"), Bullets(result.notes)]
    blocks += _build_comparison_section(result)
    if result.fit:
        blocks += [Heading("Process model"), *result.fit.build_report_blocks()]
    blocks += [*_build_learning_section(result), *_build_stability_section(result)]
    return [*blocks, Heading("Evaluation method"), _describe_method(result)]


def _describe_deployment(result: TuningData) -> str:
    """Name the file of the recommended controller and, for the table, its trade-offs."""
    if result.recommended == "fixed":
        return "Enter the gains below, or export controller.json with qcontrol export."
    performance, tests = result.selection.performance, result.selection.stability_tests
    movement_ratio = performance["adaptive"].movement / performance["fixed"].movement
    return (
        f"Its output movement is {movement_ratio:.2f} times that of the fixed PID, and it no "
        f"longer settles at a process gain of {_format_factor(tests['adaptive'].gain_limit)} "
        f"(fixed: {_format_factor(tests['fixed'].gain_limit)}). It is saved as controller.json, "
        "which qcontrol export converts to C or Structured Text. In a standard PID block, enter "
        "the fixed gains."
    )


def _describe_fault_response(result: TuningData) -> str:
    timeout, output = result.controller.fault_timeout, result.controller.fault_output
    if math.isinf(timeout):
        return "On invalid readings the output is held indefinitely."
    target = (
        "its last steady-state value. Set a safe value with `fault_output`"
        if output is None
        else f"{output:g} {result.fixed.units.output}".rstrip()
    )
    return f"After a fault timeout of {_format_time(timeout, result)}, the output goes to {target}."


def _format_factor(value: float | None) -> str:
    return f"x{value:.2f}" if value else f"over x{MAX_MISMATCH_FACTOR:g}"


def _format_time(value: float, result: TuningData) -> str:
    return f"{value:.4g} {result.fixed.units.time}".rstrip()


def _format_robustness(result: TuningData) -> str:
    robustness = result.robustness
    return (
        f"Ms {robustness.ms:.2f}, gain margin {robustness.gain_margin:.3g}, "
        f"phase margin {robustness.phase_margin:.0f} degrees"
    )


def _describe_cost(result: TuningData) -> str:
    return (
        f"Cost is the integrated absolute error (IAE) plus {result.scenario.movement_weight:.3g} "
        "times the movement, which is the total variation of the controller output."
    )


def _describe_simc(result: TuningData) -> str:
    """Explain a SIMC baseline that is unstable, or that costs less by violating a constraint."""
    gains = result.controllers["simc"].gains
    robustness = result.scenario.frequency_response.compute_robustness(gains)
    if not robustness.stable:
        return "SIMC PI does not stabilize this process, so its cost is that of divergence."
    if result.cost["simc"] >= result.cost["fixed"]:
        return ""
    prefix = "SIMC PI costs less than the fixed PID only because its"
    if robustness.ms > result.ms_limit:
        return f"{prefix} Ms of {robustness.ms:.2f} exceeds the limit."
    overshoot = result.selection.performance["simc"].overshoot
    if overshoot > result.scenario.overshoot_limit:
        return f"{prefix} overshoot of {overshoot:.0%} exceeds the limit."
    return ""


def _format_gain_units(units: Units) -> tuple[str, str, str]:
    time = units.time or "time unit"
    if not (units.output and units.measurement):
        return "", f"/{time}", time
    output = f"({units.output})" if "/" in units.output else units.output
    return (
        f"{output}/{units.measurement}",
        f"{output}/({units.measurement} {time})",
        f"{output} {time}/{units.measurement}",
    )


def _format_terms(names: str, values: Sequence[float], units: Sequence[str]) -> list[str]:
    terms = zip(names.split(), values, units, strict=True)
    return [f"{name} {value:.4g} {unit}".rstrip() for name, value, unit in terms]


def _build_gain_rows(result: TuningData) -> list[list[str]]:
    gains, units = result.fixed.gains, result.fixed.units
    gain_units = _format_gain_units(units)
    rows = [["parallel", *_format_terms("Kp Ki Kd", (gains.kp, gains.ki, gains.kd), gain_units)]]
    form_units = gain_units[0], units.time, units.time
    for name, form in result.gain_forms.items():
        terms = _format_terms("Kc Ti Td", form, form_units) if form else ["none: Ti < 4 Td", "", ""]
        rows.append([name, *terms])
    return rows


def _build_gains_section(result: TuningData) -> Iterator[Block]:
    gains, scenario = result.fixed.gains, result.scenario
    low, high = scenario.limits
    limits = f"{low:.4g} to {high:.4g} {result.fixed.units.output}".rstrip()
    filter_time = _format_time(gains.filter_time, result)
    delay_margin = _format_time(result.robustness.delay_margin, result)
    model_names = " and ".join(model.name for model in scenario.models)
    scope = f", on the worst of the {model_names} fits" if len(scenario.models) > 1 else ""
    scope += ", at the worst operating point" if len(scenario.linearizations) > 1 else ""
    yield Heading("Fixed gains")
    yield Table(["Form", "Proportional", "Integral", "Derivative"], _build_gain_rows(result))
    yield Bullets(
        [
            f"The sample time is {_format_time(scenario.dt, result)}, and the output is "
            + (f"limited to {limits}." if math.isfinite(low) else "not limited."),
            f"The setpoint weight is {gains.setpoint_weight:.2f}: the proportional term acts on "
            f"{gains.setpoint_weight:.0%} of a setpoint change.",
            f"The derivative acts on the measurement, with a filter time constant of {filter_time}."
            if gains.kd
            else "There is no derivative term.",
            "The gains are negative: the controller output rises when the measurement rises."
            if gains.kp < 0
            else "The controller output falls when the measurement rises.",
            f"{_format_robustness(result)}, delay margin {delay_margin}{scope}. "
            f"The limit on Ms is {result.ms_limit:g}.",
            _describe_fault_response(result),
        ]
    )
    clamped = result.fixed.plain_gains
    if clamped and (gains.setpoint_weight < 1 or (gains.kd and gains.filter_time)):
        yield (
            "For a PID without a derivative filter or setpoint weight, these parallel gains meet "
            f"the same limit: Kp {clamped.kp:.4g}, Ki {clamped.ki:.4g}, Kd {clamped.kd:.4g}."
        )
    yield Details("Classical tuning rules", [_build_rule_table(result)])


def _build_rule_table(result: TuningData) -> Table:
    linearizations, dt = result.scenario.linearizations, result.scenario.dt
    rows = []
    for name, rule in _RULES.items():
        with suppress(InputError):  # the loop has no ultimate gain
            gains = rule(linearizations[len(linearizations) // 2], dt)
            response = FrequencyResponse(linearizations[::3], dt, gains.filter_time)
            robustness = response.compute_robustness(gains)
            rows.append([name, *gains.ideal(), robustness.ms if robustness.stable else "unstable"])
    caption = "Ideal form, at the middle of the setpoint range, including the sampling delay."
    return Table(["Rule", "Kc", "Ti", "Td", "Ms"], rows, caption)


def _build_comparison_section(result: TuningData) -> Iterator[Block]:
    selection = result.selection
    names = [name for name in LABELS if name in selection.performance]
    rows = []
    for name in names:
        metrics = selection.performance[name]
        cost, ratio = metrics.cost, metrics.cost_ratio
        rows.append(
            [
                LABELS[name],
                cost.value,
                f"{format_value(cost.low)} to {format_value(cost.high)}",
                round(ratio.value, 3),
                f"{ratio.low:.3f} to {ratio.high:.3f}" if name != "fixed" else "",
                metrics.iae,
                metrics.movement,
                round(100 * metrics.overshoot),
            ]
        )
    yield Heading("Controller comparison")
    yield Table(
        [
            *("Controller", "Cost", "95% interval", "Ratio to fixed", "95% interval"),
            *("IAE", "Movement", "Overshoot %"),
        ],
        rows,
        f"Means over the same {selection.episode_count:,} held-out episodes; lower is better. "
        f"{_describe_cost(result)} Overshoot is the maximum over eight steps on the model.",
        names.index(result.recommended),
    )
    if simc_note := _describe_simc(result):
        yield simc_note
    yield plots.plot_responses(result)
    stress_ratios = {
        LABELS[name]: selection.performance[name].stress_ratios for name in names if name != "fixed"
    }
    yield Table(
        ["Stress test", *stress_ratios],
        [
            [corner, *(round(ratios[corner], 2) for ratios in stress_ratios.values())]
            for corner in selection.performance["fixed"].stress_ratios
        ],
        "Cost relative to the fixed PID under larger model mismatch. The limit for the learned "
        f"table is {MAX_STRESS_RATIO}.",
    )
    yield plots.plot_responses(result, STRESS_CORNERS[0])


def _build_learning_section(result: TuningData) -> Iterator[Block]:
    table = result.adaptive.table
    assert table is not None
    yield Heading("Learned table")
    yield (
        "At each sample the controller looks up a bucket and scales the fixed gains. The fixed "
        f"gains apply at steady state, with the error within {table.steady_error_band:.3g} and "
        f"its rate within {table.steady_rate_band:.3g}, and in any bucket with fewer than "
        f"{MIN_SAMPLES} training "
        "samples."
    )
    yield plots.plot_gain_table(result.adaptive)
    yield plots.plot_learning_curve(result)


def _build_stability_section(result: TuningData) -> Iterator[Block]:
    tests, units = result.selection.stability_tests, result.fixed.units
    has_dead_time = result.scenario.process.dead_time > 0

    def format_column(test: StabilityTestResult) -> list[str]:
        return [
            _format_factor(test.gain_limit),
            _format_factor(test.dead_time_limit) if has_dead_time else "no dead time",
            f"{test.limit_cycle_count} of {test.run_count}",
            format_value(test.max_amplitude) if test.limit_cycle_count else "none",
            f"{test.switching_fraction:.1%}",
            format_value(test.steady_state_movement),
        ]

    row_labels = [
        "Gain at which the loop no longer settles",
        "Dead time at which the loop no longer settles",
        "Long runs with a limit cycle",
        format_label("Largest peak-to-peak amplitude", units.measurement),
        "Steady-state samples in which noise changes the gains",
        format_label("Steady-state output movement per sample", units.output),
    ]
    yield Heading("Stability tests")
    yield Callout(
        "Simulation is evidence, not proof",
        "These tests ran on the model. Commission the controller with limits and an operator.",
        warning=True,
    )
    yield Table(
        ["", *(LABELS[name] for name in tests)],
        list(zip(row_labels, *map(format_column, tests.values()), strict=True)),
        "A loop counts as settled when its peak-to-peak amplitude is below "
        f"{compute_settling_band(result.scenario):.3g}.",
    )
    if result.selection.gain_sets:
        yield from _build_gain_set_blocks(result)


def _build_gain_set_blocks(result: TuningData) -> Iterator[Block]:
    gain_sets = result.selection.gain_sets
    robust_times = [row.time_fraction for row in gain_sets if row.ms <= result.ms_limit]
    unstable_times = [row.time_fraction for row in gain_sets if math.isinf(row.ms)]
    scope = " at their operating points" if len(result.scenario.linearizations) > 1 else ""
    yield (
        f"The table has {len(gain_sets)} distinct gain sets. If frozen, {len(robust_times)} would "
        f"meet the Ms limit and {len(unstable_times)} would be unstable{scope}. They are active "
        f"for {sum(robust_times):.0%} and {sum(unstable_times):.1%} of the time. A set is active "
        "only while the loop is in its bucket, so the tests above are more informative than any "
        "frozen-gain Ms."
    )
    rows = [
        [
            *(round(scale, 2) for scale in gain_set.scales),
            gain_set.bucket_count,
            round(100 * gain_set.time_fraction, 2),
            gain_set.ms if math.isfinite(gain_set.ms) else None,
            "stable" if math.isfinite(gain_set.ms) else "unstable",
        ]
        for gain_set in gain_sets
    ]
    header = ["kp x", "ki x", "kd x", "Buckets", "% of time", "Ms", "If frozen"]
    yield Details("Ms and stability of every gain set", [Table(header, rows)])


def _describe_method(result: TuningData) -> str:
    scenario = result.scenario
    low, high = scenario.setpoints
    duration = _format_time(scenario.step_count * scenario.dt, result)
    return (
        f"An episode lasts {duration}. It steps between two setpoints from {low:.4g} to "
        f"{high:.4g}, and halfway a load of up to "
        f"{MAX_LOAD_FRACTION * scenario.input_span:.3g} enters at the process input. The "
        f"measurement noise is {scenario.noise:.3g}, and the gain, lags and dead time each have up "
        f"to {MAX_MODEL_ERROR:.0%} model error. Training, validation and this comparison use three "
        "separate sets of episodes."
    )
