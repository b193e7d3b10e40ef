"""A learning curve of bounded size: when it is full, adjacent rows are merged."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plants.arrays import Floats, Ints
from plants.jit import inlined, kernel, to_unsigned

MAX_ROWS = 2048
_COUNT, _STEPS, _RETURN, _SQUARED_RETURN, _EPSILON, _START_VALUE, _TERMINATED = range(7)
_EPISODE_COUNT, _MERGE_COUNT = 0, 1


class EpisodeHistory(NamedTuple):
    """Episode statistics, summed over consecutive episodes in each row."""

    sums: Floats
    counters: Ints


def create_history() -> EpisodeHistory:
    """Return an empty history."""
    return EpisodeHistory(np.zeros((MAX_ROWS, _TERMINATED + 1)), np.zeros(2, dtype=np.int64))


@kernel
def _merge_rows(sums: Floats) -> None:
    for row in range(MAX_ROWS):
        for column in range(sums.shape[1]):
            is_used = row < MAX_ROWS // 2
            sums[row, column] = sums[2 * row, column] + sums[2 * row + 1, column] if is_used else 0


@inlined
def record_episode(
    history: EpisodeHistory,
    step_count: int,
    episode_return: float,
    epsilon_sum: float,
    start_value: float,
    terminated: int,
) -> None:
    """Add one episode's statistics to `history`."""
    sums, counters = history
    if counters[_EPISODE_COUNT] >> counters[_MERGE_COUNT] == MAX_ROWS:
        counters[_MERGE_COUNT] += 1
        _merge_rows(sums)
    row = to_unsigned(counters[_EPISODE_COUNT] >> counters[_MERGE_COUNT])
    counters[_EPISODE_COUNT] += 1
    sums[row, _COUNT] += 1
    sums[row, _STEPS] += step_count
    sums[row, _RETURN] += episode_return
    sums[row, _SQUARED_RETURN] += episode_return * episode_return
    sums[row, _EPSILON] += epsilon_sum
    sums[row, _TERMINATED] += terminated
    sums[row, _START_VALUE] += start_value


def _create_column() -> Floats:
    return np.zeros(0)


@dataclass(frozen=True, eq=False)
class LearningCurve:
    """Training statistics in at most 2,048 rows, each averaged over consecutive episodes.

    In a continuing task, each 1,000 steps count as an episode.

    Attributes
    ----------
    episode, step : ndarray
        The cumulative counts at the end of each row.
    returns, return_std : ndarray
        The mean and standard deviation of the undiscounted return, including exploration.
    length, epsilon : ndarray
        The mean episode length and exploration rate.
    value : ndarray
        The mean estimated value of the initial state.
    terminated : ndarray
        The fraction of episodes that ended by termination, not truncation.
    """

    episode: Floats = field(default_factory=_create_column)
    step: Floats = field(default_factory=_create_column)
    returns: Floats = field(default_factory=_create_column)
    return_std: Floats = field(default_factory=_create_column)
    length: Floats = field(default_factory=_create_column)
    epsilon: Floats = field(default_factory=_create_column)
    value: Floats = field(default_factory=_create_column)
    terminated: Floats = field(default_factory=_create_column)

    @classmethod
    def from_history(cls, history: EpisodeHistory) -> LearningCurve:
        """Convert the sums of `history` to means."""
        sums = history.sums[history.sums[:, _COUNT] > 0].T
        counts = sums[_COUNT]
        with np.errstate(all="ignore"):
            returns = sums[_RETURN] / counts
            return cls(
                episode=counts.cumsum(),
                step=sums[_STEPS].cumsum(),
                returns=returns,
                return_std=np.sqrt(np.maximum(sums[_SQUARED_RETURN] / counts - returns**2, 0)),
                length=sums[_STEPS] / counts,
                epsilon=sums[_EPSILON] / sums[_STEPS],
                value=sums[_START_VALUE] / counts,
                terminated=sums[_TERMINATED] / counts,
            )

    def __len__(self) -> int:
        return len(self.episode)

    def moving_average(self, column: str = "returns", episodes: int = 100) -> Floats:
        """Return, at each row, the mean of `column` over the rows that span the last `episodes`.

        Examples
        --------
        >>> curve = LearningCurve(episode=np.array([1, 2, 3]), returns=np.array([0, 2, 6]))
        >>> curve.moving_average(episodes=2).tolist()
        [0.0, 1.0, 4.0]
        """
        bounds = np.concatenate([[0], self.episode])
        totals = np.concatenate([[0], np.cumsum(getattr(self, column) * np.diff(bounds))])
        window_starts = self.episode - max(episodes, 1)
        start_rows = np.maximum(np.searchsorted(bounds, window_starts, "right") - 1, 0)
        return np.asarray((totals[1:] - totals[start_rows]) / (self.episode - bounds[start_rows]))
