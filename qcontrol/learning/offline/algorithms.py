"""Tabular batch Q-learning, implicit Q-learning (IQL) and conservative Q-learning (CQL).

Each algorithm is an operator from a state's action values to its state value.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from plants.arrays import Bools, Floats, Ints
from qcontrol.learning.offline.empirical_mdp import EmpiricalMDP, ValueOperator

type Method = Literal["q", "iql", "cql"]


@dataclass(frozen=True)
class OfflineAgent:
    """The hyperparameters of `train_offline`."""

    method: Method
    expectile: float
    penalty: float
    only_tried: bool

    def fit_policy(self, mdp: EmpiricalMDP) -> tuple[Floats, Ints]:
        """Return the action values and the selected action of each logged state."""
        mask = mdp.support if self.only_tried else np.ones_like(mdp.support)
        behaviour = mdp.behaviour_policy
        q, values = mdp.solve_fixed_point(
            _create_max_operator(mask), mask, is_pessimistic=self.only_tried
        )
        scores = q
        penalty_scale = self.penalty * mdp.compute_target_std(values)
        if self.method == "iql":
            q, _ = mdp.solve_fixed_point(_create_iql_operator(behaviour, self.expectile), mask)
            # The mode of the advantage-weighted policy, behaviour * exp(Q / temperature).
            min_counts = np.where(mask, mdp.counts, np.inf).min(axis=1, keepdims=True)
            scores = q + penalty_scale / np.sqrt(min_counts) * np.log(np.where(mask, behaviour, 1))
        elif self.method == "cql" and penalty_scale > 1e-9 * np.abs(values).max():
            penalties = penalty_scale / np.sqrt(np.maximum(mdp.counts.sum(axis=1), 1))
            operator = _create_cql_operator(behaviour, penalties)
            targets, _ = mdp.solve_fixed_point(operator, mask)
            weights, offset = operator(targets)
            cap = ((weights * targets).sum(axis=1) + offset)[:, np.newaxis]
            uncapped = targets + penalties[:, np.newaxis]
            # Among the capped actions, select the one with the largest part of the penalty.
            q, scores = np.minimum(uncapped, cap), behaviour * (uncapped - cap)
        return np.where(mask, q, -np.inf), np.where(mask, scores, -np.inf).argmax(axis=1)


def encode_one_hot(actions: Ints, action_count: int) -> Floats:
    """Return the action probabilities of a deterministic policy."""
    return np.asarray(actions[:, np.newaxis] == np.arange(action_count), dtype=np.float64)


def _create_max_operator(mask: Bools) -> ValueOperator:
    """Batch Q-learning: the state value is the maximum over the actions in `mask`."""
    return lambda q: (encode_one_hot(np.where(mask, q, -np.inf).argmax(axis=1), q.shape[1]), 0.0)


def _create_iql_operator(behaviour: Floats, expectile: float) -> ValueOperator:
    """IQL: the state value is an upper expectile of the logged actions' values."""

    def compute_weights(q: Floats) -> tuple[Floats, float]:
        # The expectile is the largest weighted mean in which the top k actions have the weight
        # `expectile` and the others ``1 - expectile``.
        ranks, masses, sums = _accumulate_by_rank(q, behaviour)
        extra_weight, base_weight = 2 * expectile - 1, 1 - expectile
        numerators = extra_weight * sums + base_weight * sums[:, -1:]
        means = numerators / (extra_weight * masses + base_weight)
        is_upper = ranks <= means.argmax(axis=1, keepdims=True)
        return _normalize_rows(behaviour * np.where(is_upper, expectile, base_weight)), 0.0

    return compute_weights


def _create_cql_operator(behaviour: Floats, penalties: Floats) -> ValueOperator:
    """CQL: minimize the squared TD error plus ``penalty * (max Q - mean logged Q)`` in each state.

    The minimizer adds the penalty to every logged value and caps the highest ones at a common
    level, which is lower the rarer they are in the log. That cap is the state value.
    """

    def compute_weights(q: Floats) -> tuple[Floats, Floats]:
        ranks, masses, sums = _accumulate_by_rank(q, behaviour)
        masses = np.where(masses > 0, masses, 1)
        last_capped = ((sums - penalties[:, np.newaxis]) / masses).argmax(axis=1, keepdims=True)
        offset = penalties * (1 - 1 / np.take_along_axis(masses, last_capped, axis=1)[:, 0])
        return _normalize_rows(behaviour * (ranks <= last_capped)), offset

    return compute_weights


def _accumulate_by_rank(q: Floats, behaviour: Floats) -> tuple[Ints, Floats, Floats]:
    """Return each action's rank, and the cumulative probability and weighted value by rank."""
    order = np.where(behaviour > 0, -q, np.inf).argsort(axis=1, kind="stable")
    masses = np.take_along_axis(behaviour, order, axis=1).cumsum(axis=1)
    sums = np.take_along_axis(behaviour * q, order, axis=1).cumsum(axis=1)
    return order.argsort(axis=1), masses, sums


def _normalize_rows(weights: Floats) -> Floats:
    totals = weights.sum(axis=1, keepdims=True)
    return np.asarray(weights / np.where(totals > 0, totals, 1))
