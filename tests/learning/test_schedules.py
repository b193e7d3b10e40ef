import pytest

from qcontrol import Exponential, InputError, Linear, VisitCount
from qcontrol.learning.learners.schedules import evaluate_schedule, pack_schedule


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (0.3, 0.3),
        (Linear(1, 0, steps=200), 0.75),
        (Linear(1, 0, episodes=20), 0.5),
        (Linear(1, 0.2, steps=10), 0.2),
        (Exponential(1, 0.01, steps=100), 0.1),
        (VisitCount(3), 0.25),
        (VisitCount(3, power=0.5, start=0.5), 0.25),
        (VisitCount(3, power=0.75), 0.25**0.75),
        (VisitCount(3, power=0.6), 0.25**0.6),
        (VisitCount(3, end=0.4), 0.4),
    ],
)
def test_evaluate_schedule_returns_expected_value(schedule, expected):
    assert evaluate_schedule(
        pack_schedule(schedule), steps=50, episodes=10, visits=9
    ) == pytest.approx(expected)


@pytest.mark.parametrize(
    "create_schedule",
    [
        lambda: Linear(1, 0),
        lambda: Linear(1, 0, steps=5, episodes=5),
        lambda: Linear(2, 0, steps=5),
        lambda: Exponential(1, 0, steps=5),
        lambda: VisitCount(0),
        lambda: pack_schedule("fast"),
    ],
)
def test_schedule_rejects_invalid_parameters(create_schedule):
    with pytest.raises(InputError):
        create_schedule()
