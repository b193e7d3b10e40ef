"""Initial states and disturbances in separately seeded blocks, for random access to any row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plants.base import Outcomes, Sampler

UNLIMITED = 2**62  # a step or episode limit that is never reached
_MAX_BLOCK_SIZE = 2**17  # values
# Separate streams keep training and evaluation independent under the same seed.
TRAINING_STREAM, EVALUATION_STREAM, EXPLORATION_STREAM = range(3)


class RandomBlockStream:
    """An infinite sequence of random rows, of which one block is in memory.

    Attributes
    ----------
    block : ndarray
        Its length is a power of two. Row i of the sequence is at index ``i % len(block)``.
    """

    def __init__(
        self,
        distribution: Sampler,
        sample_rows: Callable[[np.random.Generator, int], Any],
        seed_key: tuple[int, ...],
        max_rows: int,
    ) -> None:
        self._sample_rows, self._seed_key, self._block_index = sample_rows, seed_key, -1
        self.block = sample_rows(np.random.default_rng(0), 1).copy()
        self._is_constant = isinstance(distribution, Outcomes) and len(distribution.values) == 1
        row_capacity = max(_MAX_BLOCK_SIZE // max(self.block.size, 1), 1)
        self._row_count = min(1 << (row_capacity.bit_length() - 1), max_rows)

    def load_block(self, row: int) -> int:
        """Load the block that contains `row`, and return the first row after it."""
        if self._is_constant:
            return UNLIMITED
        block_index = row // self._row_count
        if block_index != self._block_index:
            rng = np.random.default_rng([block_index, *self._seed_key])
            self.block, self._block_index = self._sample_rows(rng, self._row_count), block_index
        return (block_index + 1) * self._row_count

    def read_rows(self, start: int, stop: int) -> Any:
        """Return a copy of the rows from `start` to `stop`, which may span several blocks."""
        if self._is_constant:
            return np.repeat(self.block, stop - start, axis=0)
        parts = []
        while start < stop:
            end, offset = min(self.load_block(start), stop), start % self._row_count
            parts.append(self.block[offset : offset + end - start])
            start = end
        return np.concatenate(parts)
