"""Calendars of days, weeks and months."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from plants.arrays import Ints
from qcontrol.readers.tables.column import Dates

type Period = Literal["day", "week", "month", "period"]

PERIODS_PER_YEAR: dict[Period, int] = {"day": 365, "week": 52, "month": 12, "period": 0}
_MONDAY = 4  # days from 1 January 1970


@dataclass(frozen=True)
class Calendar:
    """Numbers the periods from 1970. A week starts `anchor` days after a Thursday.

    A period is `step` weeks or months, from the one numbered `phase`. Dates are shifted by
    `offset` days, so that one that is a few days off falls in its own period.
    """

    period: Period
    anchor: int = _MONDAY
    offset: int = 0
    step: int = 1
    phase: int = 0

    @property
    def name(self) -> Period:
        """The period's name, which is "period" for several weeks or months."""
        return self.period if self.step == 1 else "period"

    @property
    def length(self) -> str:
        """The period's length in words."""
        return f"one {self.period}" if self.step == 1 else f"{self.step} {self.period}s"

    def get_period_numbers(self, times: Dates) -> Ints:
        """Return the period that contains each time."""
        days = times.astype("datetime64[D]") + np.timedelta64(self.offset, "D")
        counts = days.astype("datetime64[M]" if self.period == "month" else days.dtype)
        numbers = counts.astype(np.int64)
        if self.period == "week":
            numbers = (numbers - self.anchor) // 7
        return np.asarray((numbers - self.phase) // self.step)

    def get_start_dates(self, numbers: Ints) -> Dates:
        """Return the first day of each period."""
        numbers = numbers * self.step + self.phase
        if self.period == "month":
            return numbers.astype("datetime64[M]").astype("datetime64[D]")
        days = numbers * 7 + self.anchor if self.period == "week" else numbers
        return days.astype("datetime64[D]")


def get_weekdays(days: Dates) -> Ints:
    """Return the day of the week, with Monday as 0."""
    return (days.astype("datetime64[D]").astype(np.int64) - _MONDAY) % 7


def has_time_of_day(times: Dates) -> bool:
    """Return whether many times of day differ, as those of transactions do and of totals do not."""
    sample = times[:: max(1, len(times) // 1000)]
    hours = (sample - sample.astype("datetime64[D]")) / np.timedelta64(1, "h")
    return bool(np.mean(np.abs(hours - np.sort(hours)[len(hours) // 2]) > 1) > 0.2)
