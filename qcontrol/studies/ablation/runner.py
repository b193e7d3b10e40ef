"""Compare learning options or parameters on the same seeds."""

import itertools
import time
from collections.abc import Iterator, Mapping

import numpy as np

from plants.errors import InputError, require_integer
from qcontrol.learning.learners.agents import Replay, TDAgent
from qcontrol.learning.simulation.stateful_plant import StatefulPlant
from qcontrol.learning.simulation.validation import require_grid
from qcontrol.memory import require_memory
from qcontrol.options import accept_options
from qcontrol.parallel import get_worker_count
from qcontrol.studies.ablation.agents import build_agents
from qcontrol.studies.ablation.metrics import Run
from qcontrol.studies.ablation.result import AblationResult
from qcontrol.studies.ablation.runs import Job, resolve_plant, run_job
from qcontrol.studies.directory import StudyDirectory, describe_settings
from qcontrol.studies.fingerprint import compute_fingerprint
from qcontrol.studies.options import AblationOptions
from qcontrol.studies.tasks.plant import compute_optimal_returns, count_evaluation_episodes
from qcontrol.studies.tasks.registry import identify_plant

_DEFAULT_EPISODES = 1000
_SAMPLE_POINT_COUNT = 200
_CHECKPOINT_COUNT, _ENVIRONMENT_CHECKPOINT_COUNT = 40, 8
_EVALUATION_EPISODES = 20
_BYTES_PER_RUN = 20_000


@accept_options(AblationOptions)
def ablation(options: AblationOptions) -> AblationResult:
    """Train several agents on the same seeds, and compare their learning speed and final return.

    Without `agents` or `sweep`, it compares classic Q-learning, Double Q-learning, Double with
    n-step returns, and that with experience replay.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    AblationResult

    Examples
    --------
    >>> study = ablation("cliff-walk", ["q", "sarsa"], episodes=200, seeds=2, progress=False)
    >>> list(study.agents), study.optimum
    (['QLearning', 'Sarsa'], -13.0)
    """
    start_time = time.perf_counter()
    seed_count = require_integer("seeds", options.seeds, at_least=1)
    first_seed = require_integer("seed", options.seed, at_most=2**62)
    run_length, is_step_based = _validate_run_length(options), options.steps is not None
    agent_specs = list(options.agents) if isinstance(options.agents, Iterator) else options.agents
    sweep = None if options.sweep is None else [np.ravel(row).tolist() for row in options.sweep]
    agents = build_agents(agent_specs, sweep, options.base)
    plant = resolve_plant(options.plant)
    is_stateful, grid = isinstance(plant, StatefulPlant), require_grid(plant, options.grid)
    if not (is_step_based or is_stateful or plant.terminates or plant.max_steps):
        raise InputError(f"`steps` is required, because no episode of {plant.name} ever ends.")
    requested_settings = describe_settings(
        study="ablation",
        **identify_plant(options.plant, plant.name, lambda: plant),
        agents=agent_specs,
        sweep=sweep,
        base=options.base,
        grid=options.grid
        and f"{options.grid.shape} buckets, edges {compute_fingerprint(options.grid.edges)}",
        episodes=options.episodes,
        steps=options.steps,
        seeds=seed_count,
        seed=first_seed,
    )
    directory = StudyDirectory(options.out, requested_settings)
    if directory.manifest and directory.manifest.result:
        return AblationResult.from_manifest(directory.manifest)

    worker_count = get_worker_count(1 if options.scheduler else options.workers)
    _check_memory(agents, grid.size * plant.action_count, seed_count, worker_count)
    evaluation_episodes = count_evaluation_episodes(plant, _EVALUATION_EPISODES)
    optimal_returns = compute_optimal_returns(plant, evaluation_episodes, first_seed)
    optimum = None if optimal_returns is None else float(optimal_returns.mean())
    checkpoints = _compute_checkpoints(run_length, is_stateful)
    sample_points = _compute_sample_points(run_length)
    protocol_key = compute_fingerprint([grid.edges, run_length, checkpoints, sample_points])
    seeds = list(range(first_seed, first_seed + seed_count))
    jobs = {
        # An agent's repr holds only documented names, and includes the defaults.
        compute_fingerprint([name, repr(agent), seed, protocol_key]): Job(
            plant_source=options.plant,
            grid=grid,
            agent=agent,
            seed=seed,
            checkpoints=checkpoints,
            sample_points=sample_points,
            is_step_based=is_step_based,
            evaluation_episodes=evaluation_episodes,
            evaluation_seed=first_seed,
            optimum=optimum,
        )
        for name, agent in agents.items()
        for seed in seeds
    }
    runs, reused_run_count, notes = directory.complete_runs(
        run_job, jobs, Run, options, use_threads=not is_stateful
    )
    runs_by_agent = map(list, itertools.batched(runs, seed_count, strict=True))
    study = AblationResult(
        plant_name=plant.name,
        time_unit="step" if is_step_based else "episode",
        sample_points=sample_points,
        checkpoints=checkpoints,
        agents={name: repr(agent) for name, agent in agents.items()},
        runs=dict(zip(agents, runs_by_agent, strict=True)),
        optimum=optimum,
        seeds=seeds,
        seconds=time.perf_counter() - start_time,
        caveats=notes,
        requested_settings=requested_settings,
        reused_run_count=reused_run_count,
    )
    directory.write_manifest(study.to_manifest())
    return study


def _validate_run_length(options: AblationOptions) -> int:
    episodes, steps = options.episodes, options.steps
    if steps is None:
        episodes = _DEFAULT_EPISODES if episodes is None else episodes
        return require_integer("episodes", episodes, at_least=1, at_most=2**44)
    if episodes is not None:
        raise InputError(f"Pass `episodes` or `steps`, not both; got {episodes} and {steps}.")
    return require_integer("steps", steps, at_least=1, at_most=2**44)


def _check_memory(
    agents: Mapping[str, TDAgent], pair_count: int, seed_count: int, worker_count: int
) -> None:
    run_count = seed_count * len(agents)
    worker_count = min(worker_count, run_count)
    for name, agent in agents.items():
        replay_capacity = agent.replay.capacity if isinstance(agent.replay, Replay) else 0
        require_memory(
            worker_count * (pair_count * 8 * (6 + 4 * agent.double) + 32 * replay_capacity),
            f"The agent {name!r}, on {worker_count} workers,",
            "Reduce the bucket count, `workers` or the replay capacity.",
        )
    require_memory(run_count * _BYTES_PER_RUN, f"`seeds={seed_count}`", "Reduce `seeds`.")


def _compute_sample_points(run_length: int) -> list[int]:
    """Return evenly spaced times at which the learning curve is sampled."""
    times = np.linspace(0, run_length, _SAMPLE_POINT_COUNT + 1)[1:]
    return list(np.unique(np.ceil(times).astype(int)).tolist())


def _compute_checkpoints(run_length: int, is_stateful: bool) -> list[int]:
    """Return geometrically spaced times at which the greedy policy is evaluated."""
    count = _ENVIRONMENT_CHECKPOINT_COUNT if is_stateful else _CHECKPOINT_COUNT
    times = np.geomspace(max(run_length / 1000, 1), run_length, count)
    return list(np.unique(times.round().astype(int)).tolist())
