"""The saved form of a training result.

The curve and small tables are JSON lists. Large tables and the checkpoint are compressed. Each
learner declares its checkpoint keys in `get_checkpoint`.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from plants.errors import InputError
from qcontrol.discretizer.grid import Discretizer, SavedGrid
from qcontrol.learning.learners.learning_curve import LearningCurve
from qcontrol.learning.results.data import TrainingData
from qcontrol.learning.results.saved_arrays import SavedArray, Shape, get_checkpoint_limits
from qcontrol.memory import require_memory
from qcontrol.storage import MAX_SAVED_BYTES, SavedFile, encode_saved
lazy from qcontrol.learning.learners.agents import ExpectedSarsa, QLearning, Replay, Sarsa
lazy from qcontrol.learning.learners.rollouts import PairedRollouts
lazy from qcontrol.learning.learners.schedules import Exponential, Linear, VisitCount
lazy from qcontrol.learning.learners.sweeps import PairedSweeps

_TD_KEYS = "learning_rate discount epsilon initial_value double n_step replay target_every planning"
_ROLLOUT_KEYS = (
    "horizon discount hold min_samples confidence initial neighbours round_steps workers"
)
# The only classes that a file can name, by saved kind, with their saved keys. The keys are the
# documented parameters. Each lambda defers a lazy import until its kind is used.
_SETTINGS_SCHEMAS: dict[str, tuple[Callable[[], type], str]] = {
    "QLearning": (lambda: QLearning, _TD_KEYS),
    "Sarsa": (lambda: Sarsa, _TD_KEYS),
    "ExpectedSarsa": (lambda: ExpectedSarsa, _TD_KEYS),
    "Replay": (lambda: Replay, "capacity batch warm_up"),
    "Linear": (lambda: Linear, "start end steps episodes"),
    "Exponential": (lambda: Exponential, "start end steps episodes"),
    "VisitCount": (lambda: VisitCount, "scale power start end"),
    "PairedRollouts": (lambda: PairedRollouts, _ROLLOUT_KEYS),
    "PairedSweeps": (lambda: PairedSweeps, "discount memory stratified"),
}
_MAX_LIST_ENTRIES = 100_000
_PEAK_MEMORY_FACTOR = 5  # while saving incompressible arrays

type _Column = list[float | None]
type _IntegerDtype = Annotated[str, msgspec.Meta(pattern=r"^u?int(8|16|32|64)$")]


@dataclass(frozen=True)
class _SavedCurve:
    episode: _Column
    step: _Column
    returns: _Column
    spread: _Column
    length: _Column
    epsilon: _Column
    value: _Column
    terminated: _Column


@dataclass(frozen=True)
class _SavedTraining:
    name: str
    grid: SavedGrid
    action_names: list[str]
    action_values: list[Any]
    greedy: list[int] | SavedArray
    q: list[_Column] | SavedArray  # null or minus infinity for a masked action
    visits: list[list[int]] | SavedArray
    clips: list[list[int]]
    steps: int
    episodes: int
    seed: int
    rows: list[str]
    peaks: _Column
    curve: _SavedCurve
    agent: dict[str, Any] | None
    checkpoint: dict[str, SavedArray]
    ranges: tuple[tuple[float, float], ...] = ()
    action_dtype: _IntegerDtype | msgspec.UnsetType = msgspec.UNSET  # only if it is not int64


def encode_training(data: TrainingData, resumable: bool) -> bytes:
    """Encode the saved file of a training result."""
    agent = _encode_settings(data.agent) if _has_schema(data.agent) else None
    checkpoint = data.checkpoint if resumable and agent else {}
    size = sum(np.asarray(array).nbytes for array in (data.q, data.visits, *checkpoint.values()))
    remedy = "Pass `resumable=False`, use fewer buckets, or store result.q with numpy.save."
    require_memory(_PEAK_MEMORY_FACTOR * size, "Saving this result", remedy)
    content = _SavedTraining(
        name=data.name,
        grid=data.grid.to_saved(),
        action_names=list(data.action_names),
        action_values=list(data.action_values),
        greedy=_encode_table(data.greedy),
        q=_encode_table(data.q),
        visits=_encode_table(data.visits),
        clips=data.clips.tolist(),
        steps=data.steps,
        episodes=data.episodes,
        seed=data.seed,
        rows=list(data.map_rows),
        peaks=data.peak_values.tolist(),
        curve=_encode_curve(data.curve),
        agent=agent,
        ranges=data.integer_ranges,
        action_dtype=msgspec.UNSET if data.action_dtype in (None, "int64") else data.action_dtype,
        checkpoint={
            key: SavedArray.from_array(np.asarray(value)) for key, value in checkpoint.items()
        },
    )
    encoded = encode_saved("training", content)
    if len(encoded) > MAX_SAVED_BYTES:
        raise InputError(
            f"A saved file must be at most 1 GiB; this result has {len(encoded):,} bytes. {remedy}"
        )
    return encoded


def decode_training[Result: TrainingData](saved: SavedFile, result_class: type[Result]) -> Result:
    """Decode a saved training result as an instance of `result_class`."""
    content = saved.parse_content(_SavedTraining)
    grid = Discretizer.from_saved(content.grid)
    shape = grid.size, len(content.action_names)
    try:
        agent = _decode_settings(content.agent)
        _check_array_sizes(content, grid, agent)
        q = _decode_table(content.q, np.float64)
        q[np.isnan(q)] = -math.inf
        greedy = _decode_table(content.greedy, np.int64)
        if greedy.min() < 0 or greedy.max() >= min(shape[1], len(content.action_values)):
            raise ValueError("an action in 'greedy' is out of range")
        return result_class(
            name=content.name,
            grid=grid,
            action_names=tuple(content.action_names),
            action_values=tuple(content.action_values),
            action_dtype=content.action_dtype or None,
            greedy=greedy,
            q=q,
            visits=_decode_table(content.visits, np.int64),
            clips=np.array(content.clips, dtype=np.int64).reshape(grid.clips.shape),
            steps=content.steps,
            episodes=content.episodes,
            seed=content.seed,
            integer_ranges=content.ranges,
            map_rows=tuple(content.rows),
            peak_values=np.array(content.peaks, dtype=np.float64),
            curve=_decode_curve(content.curve),
            agent=agent,
            checkpoint={key: array.decompress_array() for key, array in content.checkpoint.items()},
        )
    except (ValueError, TypeError, KeyError, OverflowError, zlib.error) as error:
        raise InputError(f"The saved training is not valid: {error}.") from None


def _encode_curve(curve: LearningCurve) -> _SavedCurve:
    return _SavedCurve(
        episode=curve.episode.tolist(),
        step=curve.step.tolist(),
        returns=curve.returns.tolist(),
        spread=curve.return_std.tolist(),
        length=curve.length.tolist(),
        epsilon=curve.epsilon.tolist(),
        value=curve.value.tolist(),
        terminated=curve.terminated.tolist(),
    )


def _decode_curve(saved: _SavedCurve) -> LearningCurve:
    return LearningCurve(
        episode=np.array(saved.episode, float),
        step=np.array(saved.step, float),
        returns=np.array(saved.returns, float),
        return_std=np.array(saved.spread, float),
        length=np.array(saved.length, float),
        epsilon=np.array(saved.epsilon, float),
        value=np.array(saved.value, float),
        terminated=np.array(saved.terminated, float),
    )


def _has_schema(value: object) -> bool:
    kind = type(value).__name__
    return kind in _SETTINGS_SCHEMAS and type(value) is _SETTINGS_SCHEMAS[kind][0]()


def _encode_settings(value: Any) -> Any:
    if not _has_schema(value):
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    kind = type(value).__name__
    keys = _SETTINGS_SCHEMAS[kind][1].split()
    return {"kind": kind} | {key: _encode_settings(getattr(value, key)) for key in keys}


def _decode_settings(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    arguments = {key: _decode_settings(value) for key, value in saved.items() if key != "kind"}
    get_class, _ = _SETTINGS_SCHEMAS[saved["kind"]]
    return get_class()(**arguments)


def _encode_table(values: np.ndarray) -> Any:
    return values.tolist() if values.size <= _MAX_LIST_ENTRIES else SavedArray.from_array(values)


def _decode_table(saved: list[Any] | SavedArray, dtype: type) -> np.ndarray:
    return np.asarray(saved.decompress_array() if isinstance(saved, SavedArray) else saved, dtype)


def _check_array_sizes(content: _SavedTraining, grid: Discretizer, agent: Any) -> None:
    """Validate each compressed array's shape, and the total size, before any is decompressed."""
    shape = grid.size, len(content.action_names)
    tables: list[tuple[str, Any, Shape]] = [
        ("q", content.q, shape),
        ("visits", content.visits, shape),
        ("greedy", content.greedy, shape[:1]),
    ]
    byte_count = 0
    for key, table, table_shape in tables:
        actual_shape = tuple(table.shape) if isinstance(table, SavedArray) else np.shape(table)
        if actual_shape != table_shape:
            raise ValueError(f"{key!r} must have shape {table_shape}; got {actual_shape[:8]}")
        if isinstance(table, SavedArray):  # a narrower dtype is converted to 8 bytes
            byte_count += max(table.validate_size(key, table_shape), 8 * math.prod(table_shape))
    lane_steps = content.checkpoint.get("lane_steps")
    lane_count = max(lane_steps.shape, default=0) if lane_steps else 0
    limits = get_checkpoint_limits(agent, shape, len(grid.shape), content.steps, lane_count)
    for key, array in content.checkpoint.items():
        if key not in limits:
            raise ValueError(f"the checkpoint has the unknown key {key!r:.100}")
        byte_count += array.validate_size(key, limits[key])
    byte_count += math.prod(shape)  # a temporary mask of the table
    require_memory(byte_count, "The saved training", "Open it on a machine with more memory.")
