"""Sweep the bucket count, spacing, clipping range, action resolution and training budget."""

import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from plants.errors import InputError, require_integer, require_number
from qcontrol.memory import require_memory
from qcontrol.options import accept_options
from qcontrol.parallel import get_worker_count, run_in_background
from qcontrol.studies.directory import StudyDirectory, describe_settings
from qcontrol.studies.fingerprint import compute_fingerprint
from qcontrol.studies.granularity.result import GranularityResult
from qcontrol.studies.granularity.runs import AUTOMATIC, NETWORKS, Job, Run, Setting
from qcontrol.studies.granularity.tabular import train_table
from qcontrol.studies.options import GranularityOptions
from qcontrol.studies.tasks.axes import SPACINGS
from qcontrol.studies.tasks.base import Task
from qcontrol.studies.tasks.registry import TaskSpec, identify_plant
lazy from qcontrol.studies.granularity.networks import require_deep_extra, train_network

_MAX_ACTIONS = 1001
_DEFAULT_NETWORK_BUDGETS = (50_000,)
_MAX_AUTOMATIC_STATES = 2000  # an upper bound on what the refinement rounds can reach
_BYTES_PER_COST, _BYTES_PER_RUN = 48, 4000


@accept_options(GranularityOptions)
def granularity(options: GranularityOptions) -> GranularityResult:
    """Train every combination of settings over seeds, and recommend the smallest adequate grid.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    GranularityResult

    Examples
    --------
    >>> study = granularity("cliff-walk", bins=[1, 48], steps=30_000, seeds=2, progress=False)
    >>> study.grid.shape
    (48,)
    """
    start_time = time.perf_counter()
    seed_count = require_integer("seeds", options.seeds, at_least=1)
    first_seed = require_integer("seed", options.seed, at_most=2**62)
    resolutions: list[int | None] = [
        require_integer("actions", count, at_least=2, at_most=_MAX_ACTIONS)
        for count in _convert_to_list("actions", options.actions)
    ] or [None]
    clip_factors = [
        require_number("clip", factor, at_least=1e-6, at_most=1e6)
        for factor in _convert_to_list("clip", options.clip)
    ]
    networks = _validate_choices("deep", options.deep or None, NETWORKS)
    if options.deep_steps is not None and not networks:
        raise InputError('`deep_steps` requires `deep`, such as `deep="dqn"`.')
    terms = options.terms
    task_spec = TaskSpec(
        options.plant, options.agent, options.ranges, resolutions[0], options.demand, terms
    )
    task = task_spec.get_task()
    bins = [_validate_bins(entry, task) for entry in _convert_to_list("bins", options.bins)]
    spacings = _validate_choices("spacing", options.spacing, SPACINGS)
    budgets = _validate_budgets("steps", options.steps)
    network_budgets = _validate_budgets("deep_steps", options.deep_steps)
    episodes = options.episodes
    if episodes is not None:
        episodes = require_integer("episodes", episodes, at_least=1)
    requested_settings = describe_settings(
        study="granularity",
        **identify_plant(options.plant, task.name, lambda: task.get_definition(resolutions)),
        demand=options.demand,
        terms=dict(sorted(terms.items())) or None if isinstance(terms, Mapping) else terms,
        bins=bins or None,
        spacing=spacings or None,
        clip=clip_factors or None,
        actions=None if options.actions is None else resolutions,
        steps=budgets or None,
        episodes=episodes,
        agent=options.agent,
        ranges=options.ranges,
        deep=networks or None,
        deep_steps=network_budgets or None,
        seeds=seed_count,
        seed=first_seed,
    )
    directory = StudyDirectory(options.out, requested_settings)
    if directory.manifest and directory.manifest.result:
        return GranularityResult.from_manifest(directory.manifest)

    combinations = itertools.product(
        bins or task.default_bins,
        spacings or [task.default_spacing],
        clip_factors or [1.0],
        resolutions,
    )
    settings = [Setting(*combination) for combination in dict.fromkeys(combinations)]
    budgets, episodes = budgets or task.default_budgets, episodes or task.default_episodes
    worker_count = 1 if options.scheduler is not None else get_worker_count(options.workers)
    _check_memory(task, settings, worker_count, seed_count, len(budgets) * episodes)
    if networks:
        require_deep_extra()
        network_resolutions = [task.network_actions] if options.actions is None else resolutions
        pairs = dict.fromkeys(itertools.product(networks, network_resolutions))
        settings += [Setting(network, None, 1.0, actions) for network, actions in pairs]
    seeds, jobs = list(range(first_seed, first_seed + seed_count)), {}
    for setting, seed in itertools.product(settings, seeds):
        run_budgets = budgets if setting.is_tabular else network_budgets or _DEFAULT_NETWORK_BUDGETS
        key_parts = [setting.canonical_text, seed, run_budgets, episodes, task.agent_description]
        job = Job(task_spec, setting, seed, run_budgets, episodes, first_seed)
        jobs[compute_fingerprint(key_parts)] = job

    task.swept_axes  # noqa: B018  fills the cached property once, rather than in every thread
    # Optimizing the baselines before the runs would leave cores idle.
    wait_for_baselines = run_in_background(
        lambda: (task.evaluate_baselines(episodes, first_seed), task.compute_optimal_cost())
    )
    runs, reused_run_count, notes = directory.complete_runs(
        _run_job, jobs, Run, options, use_threads=task.releases_gil and not networks
    )
    baselines, optimum = wait_for_baselines()
    runs_by_setting = map(list, itertools.batched(runs, seed_count, strict=True))
    study = GranularityResult(
        plant_name=task.name,
        cost_description=task.cost_description,
        action_label=task.action_label,
        action_names=list(task.action_names),
        axis_names=task.axis_names,
        setting_runs=list(zip(settings, runs_by_setting, strict=True)),
        baselines=baselines,
        optimum=optimum,
        seeds=seeds,
        seconds=time.perf_counter() - start_time,
        caveats=[*notes, *task.notes],
        requested_settings=requested_settings,
        reused_run_count=reused_run_count,
    )
    directory.write_manifest(study.to_manifest())
    return study


def _run_job(job: Job) -> Run:
    return train_table(job) if job.setting.is_tabular else train_network(job)


def _convert_to_list(name: str, value: Any) -> list[Any]:
    """Return a scalar or an iterable as a list, and None as an empty list."""
    if value is None:
        return []
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise InputError(f"`{name}` must have at least one value; got an empty list.")
    return values


def _validate_choices(name: str, values: object, choices: Sequence[str]) -> list[str]:
    selected = []
    for value in _convert_to_list(name, values):
        if str(value).lower() not in choices:
            raise InputError(f"`{name}` must be one of {', '.join(choices)}; got {value!r}.")
        selected.append(str(value).lower())
    return selected


def _validate_budgets(name: str, values: object) -> tuple[int, ...]:
    budgets = {
        require_integer(name, steps, at_least=1, at_most=2**60)
        for steps in _convert_to_list(name, values)
    }
    return tuple(sorted(budgets))


def _validate_bins(bins: Any, task: Task) -> int | tuple[int, ...] | str:
    if isinstance(bins, str) and bins.lower() == AUTOMATIC:
        return AUTOMATIC
    if np.ndim(bins) == 0:
        return require_integer("bins", bins, at_least=1)
    if len(bins) != len(task.axis_names):
        raise InputError(
            f"`bins` must have one count for each axis of {task.name} "
            f"({', '.join(task.axis_names)}); got {'x'.join(map(str, bins))}."
        )
    return tuple(require_integer("bins", count, at_least=1) for count in bins)


def _check_memory(
    task: Task, settings: Sequence[Setting], worker_count: int, seed_count: int, costs_per_run: int
) -> None:
    run_count = len(settings) * seed_count
    worker_count = min(worker_count, run_count)
    for setting in settings:
        bins = task.limit_bins(setting.get_bins_per_axis(len(task.axis_names)))
        if setting.bins == AUTOMATIC:
            bins = [min(math.prod(bins), _MAX_AUTOMATIC_STATES * max(bins))]
        label = f"A table with `bins` {setting.bins_label}"
        if setting.actions:
            label += f" and `actions` {setting.actions}"
        byte_count = min(task.estimate_table_bytes(bins, setting.actions), 10**24)
        require_memory(byte_count, label, "Reduce `bins` or `actions`.")
        require_memory(
            byte_count * worker_count, f"{label}, on {worker_count} workers,", "Reduce `workers`."
        )
    require_memory(
        run_count * (_BYTES_PER_RUN + costs_per_run * _BYTES_PER_COST),
        f"Storing the results of {len(settings):,} settings with `seeds={seed_count}`",
        "Reduce `seeds` or `episodes`.",
    )
