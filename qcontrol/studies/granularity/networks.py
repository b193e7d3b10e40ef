"""DQN and PPO from stable-baselines3, on the same tasks and episodes as the tables."""

import importlib
import importlib.util
import math
import time
from typing import Any, cast

import numpy as np
lazy from gymnasium import spaces, wrappers

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import InputError
from qcontrol.learning.learners.rollouts import PairedRollouts
from qcontrol.learning.refinement import copy_plant_for_evaluation
from qcontrol.learning.simulation.actions import ActionSet
from qcontrol.learning.simulation.stateful_plant import StatefulPlant, flatten_observation
from qcontrol.studies.granularity.runs import Job, Measurement, Run, find_convergence_step
from qcontrol.studies.tasks.base import Task
from qcontrol.studies.tasks.plant import get_horizon
lazy from qcontrol.learning.simulation.gymnasium_plant import EnvironmentPlant

_SCALER_BINS = 33
_CHECKPOINT_FRACTIONS = (0.25, 0.5, 0.75)
_REWARD_SAMPLE_STEPS = 2000
_ENVIRONMENT_COUNT = 8  # vectorized, so that one forward pass serves all of them


def require_deep_extra() -> None:
    """Raise `InputError` unless stable-baselines3 is installed."""
    if importlib.util.find_spec("stable_baselines3") is None:
        raise InputError('`deep` requires the deep extra: pip install ".[deep]"')


def train_network(job: Job) -> Run:
    """Train the network of `job`, and measure it at each budget."""
    start_time, task = time.perf_counter(), job.task_spec.get_task()
    plant, scaler = task.get_plant(job.setting.actions), _ObservationScaler(task)
    model = _build_model(task, plant, scaler, job)
    policy_network = getattr(model, "q_net", model.policy)
    weight_count = sum(tensor.numel() for tensor in policy_network.parameters())

    def select_actions(observations: Floats) -> Ints:
        return np.asarray(model.predict(scaler(observations), deterministic=True)[0])

    budget = job.budgets[-1]
    checkpoint_steps = (math.ceil(fraction * budget) for fraction in _CHECKPOINT_FRACTIONS)
    checkpoints = sorted({*job.budgets, *checkpoint_steps})
    measurements: list[Measurement] = []
    curve: list[tuple[int, float]] = []
    training_start_time, evaluation_seconds = time.perf_counter(), 0.0

    def evaluate_if_due() -> None:
        nonlocal evaluation_seconds
        steps, pause_time = model.num_timesteps, time.perf_counter()
        if not checkpoints or steps < checkpoints[0]:
            return
        costs = task.evaluate_network(plant, select_actions, job.episodes, job.first_seed)
        curve.append((steps, float(costs.mean())))
        seconds = pause_time - training_start_time - evaluation_seconds
        convergence_step = find_convergence_step(curve)
        while checkpoints and steps >= checkpoints[0]:
            if (checkpoint := checkpoints.pop(0)) in job.budgets:
                measurements.append(
                    Measurement(
                        checkpoint, steps, seconds, costs.tolist(), weight_count, convergence_step
                    )
                )
        evaluation_seconds += time.perf_counter() - pause_time

    def handle_step(*_: object) -> bool:
        if len(checkpoints) > 1 and model.num_timesteps < budget:
            evaluate_if_due()
        return True

    # A single call, so that exploration decays over the full budget.
    model.learn(budget, callback=handle_step)
    evaluate_if_due()  # the last checkpoint follows the last update
    return Run(measurements, time.perf_counter() - start_time)


class _ObservationScaler:
    """Maps each swept axis to [-1, 1], piecewise linearly along the task's default spacing."""

    def __init__(self, task: Task) -> None:
        bins = [_SCALER_BINS if index < 10 else 1 for index in range(len(task.swept_axes))]
        grid = task.build_grid(bins)
        divided_axes = np.flatnonzero(np.array(grid.shape) > 1).tolist()
        axes = sorted({*task.find_swept_indices(grid), *divided_axes})
        self.knots = {axis: grid.edges[axis] for axis in axes}
        self._scaled_knots = {axis: np.linspace(-1, 1, len(grid.edges[axis])) for axis in axes}

    def __call__(self, observations: Floats) -> Any:
        columns = [
            np.interp(observations[..., axis], knots, self._scaled_knots[axis])
            for axis, knots in self.knots.items()
        ]
        return np.stack(columns, axis=-1).astype(np.float32)


def _build_model(task: Task, plant: Plant, scaler: _ObservationScaler, job: Job) -> Any:
    # Imported by name, so that type checking does not require the deep extra.
    stable_baselines = importlib.import_module("stable_baselines3")
    importlib.import_module("torch").set_num_threads(1)
    unscaled_environment = _build_environment(plant, scaler, 1.0)
    reward_scale = _estimate_reward_scale(unscaled_environment, job.seed, task.network_discount)
    environments = stable_baselines.common.vec_env.DummyVecEnv(
        [lambda: _build_environment(plant, scaler, reward_scale)] * _ENVIRONMENT_COUNT
    )
    options = {"gamma": task.network_discount, "seed": job.seed % 2**31, "device": "cpu"}
    if job.setting.bins == "dqn":
        model = stable_baselines.DQN(
            "MlpPolicy",
            environments,
            learning_rate=5e-4,
            buffer_size=min(job.budgets[-1] + _ENVIRONMENT_COUNT, 200_000),
            learning_starts=min(1000, job.budgets[0] // 4),
            batch_size=128,
            train_freq=1,
            target_update_interval=1000,
            max_grad_norm=10,
            exploration_fraction=0.3,
            **options,
        )
    else:
        model = stable_baselines.PPO(
            "MlpPolicy", environments, n_steps=128, batch_size=256, **options
        )
        if isinstance(agent := task.get_agent(plant), PairedRollouts):
            # Bias the initial policy towards the table's initial action, such as the fixed gains.
            model.policy.action_net.bias.data[agent.initial] += math.log(plant.action_count)
    # The default logger leaves a directory in the temporary directory.
    model.set_logger(stable_baselines.common.logger.Logger(None, []))
    return model


def _build_environment(plant: Plant, scaler: _ObservationScaler, reward_scale: float) -> Any:
    environment: Any
    if isinstance(plant, StatefulPlant):
        plant_copy = cast(EnvironmentPlant, copy_plant_for_evaluation(plant))
        environment = wrappers.TransformAction(
            plant_copy.environment,
            ActionSet.from_plant(plant_copy).get_action,
            spaces.Discrete(plant_copy.action_count),
        )
        environment = wrappers.TimeLimit(environment, get_horizon(plant))
    else:
        environment = plant.to_gymnasium(get_horizon(plant))
    observation_space = spaces.Box(-1, 1, (len(scaler.knots),))
    environment = wrappers.TransformObservation(
        environment,
        lambda observation: scaler(np.array(flatten_observation(observation))),
        observation_space,
    )
    return wrappers.TransformReward(environment, lambda reward: float(reward) * reward_scale)


def _estimate_reward_scale(environment: Any, seed: int, discount: float) -> float:
    """Return the factor that makes a random policy's discounted return about 10 in magnitude."""
    rng, rewards = np.random.default_rng(seed), []
    environment.reset(seed=seed % 2**31)
    for action in rng.integers(environment.action_space.n, size=_REWARD_SAMPLE_STEPS):
        _, reward, terminated, truncated, _ = environment.step(action)
        rewards.append(abs(reward))
        if terminated or truncated:
            environment.reset()
    return 10 * (1 - discount) / float(np.median(rewards) or np.mean(rewards) or 1)
