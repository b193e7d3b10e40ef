"""Schedules for the learning rate and epsilon.

No schedule depends on the length of the run, so a resumed run equals an uninterrupted one.
"""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from plants.arrays import Floats
from plants.errors import InputError, require_integer, require_number
from plants.jit import inlined

_CONSTANT, _VISIT_COUNT, _LINEAR, _EXPONENTIAL = range(4)
# Indices into a packed schedule. For `VisitCount`, the length is `scale` and the rate is `power`.
_KIND, _START, _END, _LENGTH, _RATE, _IS_PER_EPISODE = range(6)


@dataclass(frozen=True)
class _TimedSchedule:
    start: float
    end: float
    _: KW_ONLY
    steps: int | None = None
    episodes: int | None = None

    def __post_init__(self) -> None:
        require_number("start", self.start, at_least=0, at_most=1)
        require_number("end", self.end, at_least=0, at_most=1)
        if (self.steps is None) == (self.episodes is None):
            raise InputError(
                "A schedule requires exactly one of `steps` and `episodes`; "
                f"got {self.steps} and {self.episodes}."
            )
        name = "episodes" if self.steps is None else "steps"
        require_integer(name, self.steps or self.episodes or 0, at_least=1)


@dataclass(frozen=True)
class Linear(_TimedSchedule):
    """Interpolate linearly from `start` to `end`, then stay at `end`.

    Parameters
    ----------
    start, end : float
    steps, episodes : int
        The duration. Pass exactly one.

    Examples
    --------
    >>> import qcontrol
    >>> agent = qcontrol.QLearning(epsilon=qcontrol.Linear(1, 0.05, steps=100_000))
    """


@dataclass(frozen=True)
class Exponential(_TimedSchedule):
    """Decay from `start` to `end` by a constant factor, then stay at `end`.

    Parameters
    ----------
    start, end : float
        Both above 0.
    steps, episodes : int
        The duration. Pass exactly one.

    Examples
    --------
    >>> import qcontrol
    >>> agent = qcontrol.QLearning(epsilon=qcontrol.Exponential(1, 0.05, episodes=500))
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.start, self.end) == 0:
            raise InputError(
                f"`start` and `end` of an Exponential schedule must be above 0; got {self.start:g} "
                f"and {self.end:g}. Use a small positive value, or Linear."
            )


@dataclass(frozen=True)
class VisitCount:
    """Decay as ``max(end, start * (scale / (scale + n)) ** power)`` after n visits.

    For a learning rate, n counts the earlier updates of the state-action pair; for epsilon, the
    earlier visits to the state.

    Parameters
    ----------
    scale : float
    power : float, default 1
    start, end : float, default 1 and 0

    Examples
    --------
    A learning rate of ``1 / (1 + n)`` gives the sample mean of the targets.

    >>> import qcontrol
    >>> agent = qcontrol.QLearning(learning_rate=qcontrol.VisitCount(1))
    """

    scale: float
    power: float = 1.0
    start: float = 1.0
    end: float = 0.0

    def __post_init__(self) -> None:
        require_number("scale", self.scale, above=0)
        require_number("power", self.power, above=0)
        require_number("start", self.start, at_least=0, at_most=1)
        require_number("end", self.end, at_least=0, at_most=self.start)


type Schedule = float | Linear | Exponential | VisitCount


def pack_schedule(schedule: Schedule, name: str = "schedule") -> Floats:
    """Encode `schedule` for `evaluate_schedule`. An invalid constant is reported as `name`."""
    if isinstance(schedule, VisitCount):
        entries = [_VISIT_COUNT, schedule.start, schedule.end, schedule.scale, schedule.power, 0]
    elif isinstance(schedule, _TimedSchedule):
        start, end = schedule.start, schedule.end
        if isinstance(schedule, Linear):
            kind, change = _LINEAR, end - start
        else:
            kind, change = _EXPONENTIAL, math.log(end / start)
        length = schedule.steps or schedule.episodes or 1
        entries = [kind, start, end, length, change / length, schedule.steps is None]
    else:
        value = require_number(name, schedule, at_least=0, at_most=1)
        entries = [_CONSTANT, value, value, 1, 0, 0]
    return np.array(entries, dtype=np.float64)


@inlined
def evaluate_schedule(packed: Floats, steps: int, episodes: int, visits: int) -> float:
    """Return the value of a packed schedule at the given step, episode and visit counts."""
    start: float = packed[_START]
    if packed[_KIND] == _CONSTANT:
        return start
    end: float = packed[_END]
    rate: float = packed[_RATE]
    if packed[_KIND] == _VISIT_COUNT:
        factor: float = packed[_LENGTH] / (packed[_LENGTH] + visits)
        if rate == 0.5:  # square roots are several times faster than a general power
            factor = math.sqrt(factor)
        elif rate == 0.75:
            factor = math.sqrt(factor * math.sqrt(factor))
        elif rate != 1:
            factor = factor**rate
        return max(start * factor, end)
    time = episodes if packed[_IS_PER_EPISODE] else steps
    if time >= packed[_LENGTH]:
        return end
    return start + rate * time if packed[_KIND] == _LINEAR else start * math.exp(rate * time)
