"""The compressed arrays of a saved training, and the limits on their shapes."""

import math
import zlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qcontrol.learning.learners.learning_curve import create_history
lazy from qcontrol.learning.learners.agents import TDAgent
lazy from qcontrol.learning.learners.rollouts import PairedRollouts
lazy from qcontrol.learning.learners.td_learner import MIN_MODEL_HEADROOM

type Shape = tuple[int, ...]

_CHUNK_BYTES = 2**24
_MAX_RECORD_FIELDS = 5
_MAX_VECTOR_LENGTH = 2**22  # of a state, an episode's actions or the lanes, which no key declares
_MAX_COUNTER_COUNT = 64


@dataclass(frozen=True)
class SavedArray:
    """An array with zlib-compressed data."""

    type: str | list[tuple[str, str]]
    shape: list[int]
    data: bytes

    @classmethod
    def from_array(cls, values: np.ndarray) -> Self:
        """Compress `values`."""
        descriptor: Any = values.dtype.descr if values.dtype.names else values.dtype.str
        return cls(descriptor, list(values.shape), zlib.compress(values.tobytes(), 1))

    def validate_size(self, key: str, max_shape: Shape) -> int:
        """Return the decompressed byte count, or raise `ValueError` if it exceeds the schema."""
        dtype = np.dtype(self.type)
        fields = [dtype[name] for name in dtype.names] if dtype.names else [dtype]
        if len(fields) > _MAX_RECORD_FIELDS or any(
            field.kind not in "biuf" or field.itemsize > 8 for field in fields
        ):
            raise ValueError(f"{key!r} must have a numeric dtype; got {dtype!s:.100}")
        if len(self.shape) != len(max_shape) or not all(
            0 <= length <= limit for length, limit in zip(self.shape, max_shape, strict=True)
        ):
            raise ValueError(
                f"for its grid, actions and agent, {key!r} must have a shape of at most "
                f"{max_shape}; got {tuple(self.shape[:8])}"
            )
        return math.prod(self.shape) * dtype.itemsize

    def decompress_array(self) -> np.ndarray:
        """Return the array, without a second copy of its data in memory."""
        values = np.empty(self.shape, np.dtype(self.type))
        destination = values.reshape(-1).view(np.uint8)
        decompressor, pending = zlib.decompressobj(), self.data
        for start in range(0, len(destination), _CHUNK_BYTES):
            chunk = destination[start : start + _CHUNK_BYTES]
            data = decompressor.decompress(pending, len(chunk))
            if len(data) != len(chunk):
                raise ValueError(f"the data of an array of shape {values.shape} is truncated")
            chunk[:], pending = np.frombuffer(data, np.uint8), decompressor.unconsumed_tail
        return values


def get_checkpoint_limits(
    agent: Any, table_shape: tuple[int, int], axis_count: int, step_count: int, lane_count: int
) -> dict[str, Shape]:
    """Return the largest shape that the learner of `agent` can save under each checkpoint key.

    `lane_count` is the number of sub-environments of a vector environment, or 0.
    """
    state_count, action_count = table_shape
    pair_count = state_count * action_count
    limits: dict[str, Shape] = {"visits": table_shape, "clips": (axis_count, 2)}
    limits |= dict.fromkeys(("steps", "episodes"), ())
    if isinstance(agent, TDAgent):
        tables_shape = 1 + agent.double, *table_shape
        outcome_count = min(step_count, pair_count * (state_count + 1))
        headroom = MIN_MODEL_HEADROOM + lane_count
        buffer_shape: Shape = (agent.buffer_capacity,)
        if lane_count:
            buffer_shape = lane_count, max(agent.n_step, -(-agent.buffer_capacity // lane_count))
        return (
            limits
            | dict.fromkeys(("values", "updates", "frozen"), tables_shape)
            | dict.fromkeys(("permitted", "inherited", "model_place"), table_shape)
            | dict.fromkeys(("frozen_in", "leaders"), (state_count,))
            | dict.fromkeys(("state", "episode", "lane_steps"), (_MAX_VECTOR_LENGTH,))
            | dict.fromkeys(
                ("model_used", "history_counters", "peaks", "random", "place", "sums"),
                (_MAX_COUNTER_COUNT,),
            )
            | {
                "inherited_steps": (),
                "log": buffer_shape,
                "model_pairs": (2 * (pair_count + headroom),),
                "model_outcomes": (2 * (outcome_count + headroom),),
                "history_sums": create_history().sums.shape,
            }
        )
    if isinstance(agent, PairedRollouts):
        width = action_count if agent.neighbours is None else np.shape(agent.neighbours)[-1]
        return limits | {
            "q": table_shape,
            "seed": (),
            "length": (),
            "_neighbours": (action_count, width),
            "policy": (state_count,),
            "tallies": (state_count, width, 3),
            "arrivals": (state_count,),
        }
    return limits | {"q": table_shape, "pair_values": (pair_count,)}
