"""The hyperparameters of the temporal-difference (TD) learners."""

from dataclasses import dataclass
from typing import ClassVar

from plants.base import Plant, allow_all_actions
from plants.errors import InputError, require_integer, require_number
from plants.validation import can_terminate
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.schedules import Schedule, VisitCount, pack_schedule
from qcontrol.learning.learners.td_learner import TDLearner
from qcontrol.learning.learners.updates import EXPECTED_SARSA, Q_LEARNING, SARSA, AgentConfig
from qcontrol.learning.simulation.stateful_plant import StatefulPlant, get_lane_count
lazy from qcontrol.learning.learners.vector_learner import VectorTDLearner

DEFAULT_LEARNING_RATE = VisitCount(30, power=0.75)
DEFAULT_EPSILON = VisitCount(30, power=0.5)


@dataclass(frozen=True)
class Replay:
    """Experience replay: after each step, also update from stored transitions.

    Parameters
    ----------
    capacity : int, default 100,000
        The number of most recent transitions in the buffer, at 32 bytes each.
    batch : int, default 4
        The number of transitions sampled after each step.
    warm_up : int, default 100
        The step at which replay starts.

    References
    ----------
    Lin (1992), "Self-improving reactive agents based on reinforcement learning, planning and
    teaching", Machine Learning 8.

    Examples
    --------
    >>> import qcontrol
    >>> qcontrol.QLearning(replay=qcontrol.Replay(capacity=10_000)).replay
    Replay(capacity=10000, batch=4, warm_up=100)
    """

    capacity: int = 100_000
    batch: int = 4
    warm_up: int = 100

    def __post_init__(self) -> None:
        require_integer("capacity", self.capacity, at_least=1, at_most=2**53)
        require_integer("batch", self.batch, at_least=1, at_most=100_000)
        require_integer("warm_up", self.warm_up, at_most=2**53)


@dataclass(frozen=True, kw_only=True)
class TDAgent:
    """The parameters of `QLearning`, `Sarsa` and `ExpectedSarsa`, valid in any combination.

    Parameters
    ----------
    learning_rate : float or schedule
        The step size. By default it decays with each state-action pair's update count.
    discount : float, default 0.99
    epsilon : float or schedule
        The probability of a random action. By default it decays with each state's visit count.
    initial_value : float, default 0
        A value above the optimal return gives optimistic initialization.
    double : bool, default False
        Double learning: one table selects the next action and the other evaluates it.
    n_step : int, default 1
        The number of rewards in each return. Each agent documents its off-policy correction.
    replay : Replay or bool, optional
    target_every : int, default 0
        Bootstrap from a target table that is updated at this interval, in steps.
    planning : int, default 0
        The number of Dyna-Q planning updates after each step.
    """

    learning_rate: Schedule = DEFAULT_LEARNING_RATE
    discount: float = 0.99
    epsilon: Schedule = DEFAULT_EPSILON
    initial_value: float = 0.0
    double: bool = False
    n_step: int = 1
    replay: Replay | bool | None = None
    target_every: int = 0
    planning: int = 0

    _algorithm: ClassVar[int]

    def __post_init__(self) -> None:
        pack_schedule(self.learning_rate, "learning_rate")
        pack_schedule(self.epsilon, "epsilon")
        require_number("discount", self.discount, at_least=0, at_most=1)
        require_number("initial_value", self.initial_value)
        require_integer("n_step", self.n_step, at_least=1, at_most=10_000)
        require_integer("target_every", self.target_every, at_most=2**53)
        require_integer("planning", self.planning, at_most=100_000)
        if self.double not in (True, False):
            raise InputError(f"`double` must be True or False; got {self.double!r}.")
        if not isinstance(self.replay, Replay | bool | None):
            raise InputError(f"`replay` must be a bool or a Replay; got {self.replay!r}.")

    @property
    def buffer_capacity(self) -> int:
        """The number of transitions that the learner stores, for replay or n-step returns."""
        replay = Replay() if self.replay is True else self.replay
        return int(max(self.n_step, replay.capacity if replay else 1))

    def create_learner(self, plant: Plant, grid: Discretizer, seed: int) -> TDLearner:
        """Validate the hyperparameters against `plant` and return a new learner."""
        if self.discount == 1 and not (
            plant.can_terminate() if isinstance(plant, StatefulPlant) else can_terminate(plant)
        ):
            raise InputError(
                f"`discount` must be below 1, such as 0.99, because {plant.name} never terminates "
                "and its values would diverge; got 1."
            )
        replay = Replay() if self.replay is True else self.replay or None
        config = AgentConfig(
            algorithm=self._algorithm,
            discount=float(self.discount),
            has_mask=plant.allowed is not allow_all_actions,
            is_double=bool(self.double),
            n_step=int(self.n_step),
            target_interval=int(self.target_every),
            replay_batch_size=int(replay.batch) if replay else 0,
            replay_start_step=int(replay.warm_up) if replay else 0,
            planning_steps=int(self.planning),
        )
        learner_class = VectorTDLearner if get_lane_count(plant) else TDLearner
        return learner_class(
            plant,
            grid,
            seed,
            config,
            learning_rate=pack_schedule(self.learning_rate),
            epsilon=pack_schedule(self.epsilon),
            initial_value=self.initial_value,
            buffer_capacity=self.buffer_capacity,
        )


@dataclass(frozen=True, kw_only=True)
class QLearning(TDAgent):
    """Q-learning: off-policy TD control, which learns the optimal policy under any exploration.

    An n-step return bootstraps from the maximum at the first non-greedy action, so exploration
    does not bias it. See the base class `TDAgent` for the parameters.

    References
    ----------
    Watkins and Dayan (1992), "Q-learning", Machine Learning 8.

    van Hasselt (2010), "Double Q-learning", NIPS 23.

    Examples
    --------
    >>> import plants, qcontrol
    >>> agent = qcontrol.QLearning(epsilon=0.1)
    >>> qcontrol.train(plants.CliffWalk(), agent, steps=300_000).evaluate().mean
    -13.0
    """

    _algorithm = Q_LEARNING


@dataclass(frozen=True, kw_only=True)
class Sarsa(TDAgent):
    """SARSA: on-policy TD control, which learns the values of the epsilon-greedy policy.

    An n-step return follows the actions taken. In replay, each action is resampled from the
    current policy, and the return bootstraps where it differs. See the base class `TDAgent` for
    the parameters.

    References
    ----------
    Rummery and Niranjan (1994), "On-line Q-learning using connectionist systems", technical
    report CUED/F-INFENG/TR 166, Cambridge University.

    Examples
    --------
    The learned path keeps away from the cliff, so it is longer than the optimal 13 steps.

    >>> import plants, qcontrol
    >>> agent = qcontrol.Sarsa(epsilon=0.1)
    >>> qcontrol.train(plants.CliffWalk(), agent, steps=300_000).evaluate().mean < -13
    True
    """

    _algorithm = SARSA


@dataclass(frozen=True, kw_only=True)
class ExpectedSarsa(TDAgent):
    """Expected SARSA: SARSA with the expectation over the next action instead of a sample.

    An n-step return is a tree backup: each later reward is weighted by the current policy's
    probability of the actions before it. See the base class `TDAgent` for the parameters.

    References
    ----------
    van Seijen, van Hasselt, Whiteson and Wiering (2009), "A theoretical and empirical analysis of
    Expected Sarsa", IEEE ADPRL.

    Examples
    --------
    >>> import plants, qcontrol
    >>> agent = qcontrol.ExpectedSarsa()
    >>> qcontrol.train(plants.GridWorld(), agent, steps=50_000).evaluate().mean
    3.0
    """

    _algorithm = EXPECTED_SARSA
