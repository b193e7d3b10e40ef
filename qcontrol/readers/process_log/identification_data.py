"""The input-output data of a log as identification uses it, and decimated windows of it."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from plants.arrays import Floats, Ints

_MAX_SEGMENT_BOUNDARIES = 8


@dataclass(frozen=True, eq=False)
class IdentificationData:
    """Output samples from time 0, and a piecewise-constant input.

    The input takes ``input_levels[i]`` at ``switch_times[i]``. ``input_levels[0]`` is the input at
    the first sample; its switch time is never used. `setpoint` is aligned with `time`.
    """

    time: Floats
    output: Floats
    switch_times: Floats
    input_levels: Floats
    setpoint: Floats | None = None

    @classmethod
    def from_samples(cls, time: Floats, output: Floats, input_time: Floats, input: Floats) -> Self:
        """Create the data from samples of an input under a zero-order hold."""
        changes = np.flatnonzero(np.diff(input, prepend=np.nan))
        return cls(time - time[0], output, input_time[changes] - time[0], input[changes])

    def __len__(self) -> int:
        return len(self.time)

    @functools.cached_property
    def dt(self) -> float:
        """The median sample period."""
        intervals = np.diff(self.time)
        return float(f"{np.median(intervals[intervals > 0]):.9g}")

    @property
    def duration(self) -> float:
        """The time of the last sample."""
        return float(self.time[-1])

    @property
    def max_dead_time(self) -> float:
        """The longest dead time for which the data would still contain a response."""
        first_switch_time = self.switch_times[min(1, len(self.switch_times) - 1)]
        return max(0.75 * float(self.duration - max(first_switch_time, 0)), self.dt)

    @functools.cached_property
    def gap_indices(self) -> Ints:
        """The rows that follow an interval far longer than the sample period."""
        intervals = np.diff(self.time)
        return np.flatnonzero(intervals > 5 * np.quantile(intervals[intervals > 0], 0.9)) + 1

    @functools.cached_property
    def segment_boundaries(self) -> Ints:
        """The rows after the longest gaps, in which the input may have changed unlogged."""
        lengths = self.time[self.gap_indices] - self.time[self.gap_indices - 1]
        return np.sort(self.gap_indices[np.argsort(-lengths)[:_MAX_SEGMENT_BOUNDARIES]])

    def sample_input(self, times: Floats) -> Floats:
        """Return the input at `times`."""
        return self.input_levels[np.searchsorted(self.switch_times[1:], times, side="right")]

    def replace_input(self, times: Floats, inputs: Floats) -> IdentificationData:
        """Return the same outputs under an input that takes `inputs` at `times`."""
        changes = np.flatnonzero(np.diff(inputs, prepend=np.nan))
        return replace(self, switch_times=times[changes], input_levels=inputs[changes])

    def prepend_input(self, level: float) -> IdentificationData:
        """Return the data with the input stepping from `level` to its first logged value."""
        if level == self.input_levels[0]:
            return self
        start = min(self.switch_times[0], 0.0)
        times = np.concatenate([[start, start], self.switch_times[1:]])
        return self.replace_input(times, np.concatenate([[level], self.input_levels]))

    def advance_input(self) -> IdentificationData:
        """Return the data with each input applied from the sample before it is logged."""
        previous_rows = np.searchsorted(self.time, self.switch_times) - 1
        previous_times = self.time[np.maximum(previous_rows, 0)]
        intervals = np.where(previous_rows < 0, self.dt, self.switch_times - previous_times)
        intervals[np.isin(previous_rows + 1, self.gap_indices)] = self.dt
        return replace(self, switch_times=self.switch_times - intervals)

    def select_window(self, max_rows: int, block_size: int = 1) -> IdentificationData:
        """Return at most `max_rows` means of `block_size` samples, where excitation is highest."""
        block_size = max(1, min(block_size, math.ceil(len(self) / max_rows)))
        span = min(max_rows * block_size, len(self) // block_size * block_size)
        if span == len(self) and block_size == 1:
            return self
        inputs = self.sample_input(self.time)
        energy = np.cumsum(np.diff(inputs[::block_size], prepend=inputs[0]) ** 2)
        # Only changes in the first half count, so that the window also holds their response.
        starts = np.arange(0, len(self) - span + 1, block_size) // block_size
        block_count = span // block_size
        excitation = energy[starts + block_count // 2] - energy[starts + block_count // 20]
        start = block_size * int(np.argmax(excitation)) if excitation.any() else 0
        if not excitation.any() and energy[block_count // 2] == 0:
            start = len(self) - span
        return self.slice_rows(start, start + span, block_size)

    def slice_rows(self, start: int, stop: int, block_size: int = 1) -> IdentificationData:
        """Return the rows from `start` to `stop`, averaged in blocks of `block_size`."""
        time, output = (
            values[start:stop].reshape(-1, block_size).mean(axis=1)
            for values in (self.time, self.output)
        )
        first, last = np.searchsorted(self.switch_times[1:], self.time[[start, stop - 1]])
        switch_times, levels = (
            self.switch_times[first : last + 1],
            self.input_levels[first : last + 1],
        )
        if len(switch_times) > len(time) and block_size > 1:
            switch_times = self.time[start:stop:block_size]
            levels = self.sample_input(self.time[start:stop]).reshape(-1, block_size).mean(axis=1)
        window = IdentificationData.from_samples(time, output, switch_times, levels)
        if self.setpoint is None:
            return window
        return replace(window, setpoint=self.setpoint[start:stop].reshape(-1, block_size).mean(1))
