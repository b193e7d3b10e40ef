"""Synchronous Q-learning with common random numbers: one disturbance for all pairs in a sweep."""

from dataclasses import dataclass

import numpy as np

from plants.arrays import Floats, Ints
from plants.base import Plant
from plants.errors import require_number
from plants.jit import kernel
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.dynamic_programming.mdp import Indices, TabularMDP
from qcontrol.learning.dynamic_programming.tabulate import tabulate_plant
from qcontrol.learning.learners.base import Checkpoint, Learner

_CHUNK_UPDATES = 30_000_000
_EPISODIC_DECAY_POWER = 0.6  # a terminal reward propagates back only one step per sweep
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class PairedSweeps:
    """Synchronous Q-learning for a finite plant, with one sampled disturbance per sweep.

    A sweep updates every allowed state-action pair with the same disturbance (common random
    numbers), so the noise cancels in the comparison between actions. It counts as one episode,
    and as one step for each update.

    Parameters
    ----------
    discount : float, default 1
        With 1, a plant that never terminates is optimized for its long-run average reward, and
        the table holds values relative to the initial state.
    memory : float, default 4
        Sweep ``n``, from 0, has the learning rate ``memory / (memory + n)``. A larger value
        forgets early sweeps faster and leaves more noise. For a plant that terminates, the rate is
        raised to the power 0.6, and is 1 if the plant is deterministic.
    stratified : bool, default True
        Sample the disturbances with a low-discrepancy sequence.

    Examples
    --------
    >>> import plants, qcontrol
    >>> qcontrol.train(plants.CliffWalk(), qcontrol.PairedSweeps(), episodes=30).evaluate().mean
    -13.0
    """

    discount: float = 1.0
    memory: float = 4.0
    stratified: bool = True

    def __post_init__(self) -> None:
        require_number("discount", self.discount, at_least=0, at_most=1)
        require_number("memory", self.memory, above=0)

    def create_learner(self, plant: Plant, grid: Discretizer, seed: int) -> SweepLearner:
        """Tabulate `plant` and return a new learner."""
        return SweepLearner(self, plant, tabulate_plant(plant, grid), seed)


class SweepLearner(Learner):
    """A Q table trained by `PairedSweeps`.

    Attributes
    ----------
    mdp : TabularMDP
    pair_values : ndarray, shape (pairs,)
        The working action values: relative to the initial state, unless the plant terminates.
    """

    def __init__(self, agent: PairedSweeps, plant: Plant, mdp: TabularMDP, seed: int) -> None:
        super().__init__(plant, mdp.grid)
        self.mdp = mdp
        self.q[:] = -np.inf  # remains for masked actions
        self.pair_values = np.zeros(len(mdp.pair_actions))
        self._agent = agent
        self._seed = seed
        self._flat_indices = mdp.pair_rows * mdp.action_count + mdp.pair_actions
        self.q.ravel()[self._flat_indices] = 0
        self._offsets = np.ascontiguousarray(mdp.offsets.T)
        self._rewards = np.ascontiguousarray(mdp.rewards.T)

    def get_checkpoint(self) -> Checkpoint:
        """Return the state needed to resume, by saved key. The MDP is rebuilt from the plant."""
        return {"q": self.q, **super().get_checkpoint(), "pair_values": self.pair_values}

    def run_chunk(self, steps: int, episodes: int) -> None:
        """Run one chunk of sweeps, or stop when the totals reach `steps` or `episodes`."""
        pair_count = len(self._flat_indices)
        remaining_sweeps = min(episodes - self.episodes, -((self.steps - steps) // pair_count))
        # At least 32 sweeps amortize the copy into `q` after each chunk.
        sweep_count = min(remaining_sweeps, max(32, _CHUNK_UPDATES // (pair_count + 100)))
        if sweep_count <= 0:
            return
        mdp, agent = self.mdp, self._agent
        sweep_indices = self.episodes + np.arange(sweep_count)
        learning_rates = agent.memory / (agent.memory + sweep_indices)
        if mdp.terminates:
            learning_rates **= _EPISODIC_DECAY_POWER if len(mdp.probabilities) > 1 else 0
        is_relative = not mdp.terminates
        reference_row = int(mdp.start_probabilities.argmax())

        values = np.zeros((2, mdp.grid.size + 1))
        values[0, mdp.rows] = np.maximum.reduceat(self.pair_values, mdp.pair_starts[:-1])
        _run_sweeps(
            mdp.rows,
            mdp.pair_starts,
            mdp.base_rows,
            mdp.pair_patterns,
            self._offsets,
            self._rewards,
            self._sample_outcomes(sweep_indices),
            learning_rates,
            float(agent.discount),
            is_relative,
            reference_row,
            values,
            self.pair_values,
        )
        shift = 0.0
        if is_relative and agent.discount < 1:  # convert relative values back to absolute ones
            shift = values[sweep_count % 2, reference_row] * agent.discount / (1 - agent.discount)
        self.q.ravel()[self._flat_indices] = self.pair_values + shift
        self.episodes += sweep_count
        self.steps += sweep_count * pair_count
        self.visits.ravel()[self._flat_indices] = self.episodes

    def get_greedy_actions(self) -> Ints:
        """Return the best allowed action in each state, with ties resolved to the first."""
        return np.asarray(self.q.argmax(axis=1), dtype=np.int64)

    def _sample_outcomes(self, sweep_indices: Ints) -> Ints:
        bit_generator = np.random.PCG64(self._seed)
        if self._agent.stratified:
            phase = np.random.Generator(bit_generator).random()
            uniforms = (phase + sweep_indices * _INVERSE_GOLDEN_RATIO) % 1
        else:
            rng = np.random.Generator(bit_generator.advance(int(sweep_indices[0])))
            uniforms = rng.random(len(sweep_indices))
        return np.searchsorted(self.mdp.probabilities.cumsum()[:-1], uniforms, side="right")


@kernel
def _run_sweeps(
    rows: Ints,
    pair_starts: Ints,
    base_rows: Indices,
    pair_patterns: Indices,
    offsets: Indices,
    rewards: Floats,
    outcomes: Ints,
    learning_rates: Floats,
    discount: float,
    is_relative: bool,
    reference_row: int,
    values: Floats,
    q: Floats,
) -> None:
    """Apply the synchronous Q update to every pair, once for each of `outcomes`."""
    for sweep in range(len(outcomes)):
        old_values, new_values = values[sweep % 2], values[1 - sweep % 2]
        sweep_offsets, sweep_rewards = offsets[outcomes[sweep]], rewards[outcomes[sweep]]
        learning_rate = learning_rates[sweep]
        reference_value = old_values[reference_row] if is_relative else 0.0
        for state in range(len(rows)):
            max_value = -np.inf
            # Unsigned indices skip numba's check for negative ones.
            for pair in range(np.uint64(pair_starts[state]), np.uint64(pair_starts[state + 1])):
                pattern = np.uint64(pair_patterns[pair])
                next_row = np.uint64(base_rows[pair] + sweep_offsets[pattern])
                next_value = old_values[next_row] - reference_value
                target = sweep_rewards[pattern] + discount * next_value
                value = q[pair] + learning_rate * (target - q[pair])
                q[pair] = value
                max_value = max(max_value, value)
            new_values[rows[state]] = max_value
