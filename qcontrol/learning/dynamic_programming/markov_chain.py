"""Exact values of a Markov reward process, by sparse linear algebra.

`matrix` is the transition matrix, of shape (states, states).
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from plants.arrays import Bools, Floats

_MAX_DIRECT_STATES = 1500  # a larger factorization can suffer from fill-in, so try GMRES first


def compute_discounted_values(matrix: sparse.csr_array, rewards: Floats, discount: float) -> Floats:
    """Return each state's expected discounted return."""
    return _solve_system(_build_identity(len(rewards)) - discount * matrix, rewards)


def compute_average_rewards(matrix: sparse.csr_array, rewards: Floats) -> Floats:
    """Return each state's long-run reward per step (gain). `rewards` may have several columns."""
    labels, is_recurrent = _find_communicating_classes(matrix)
    _, references, class_indices = np.unique(
        labels[is_recurrent], return_index=True, return_inverse=True
    )
    count = len(class_indices)
    # gain + (I - P) bias = reward. Each class fixes the bias of one reference state at zero, and
    # its gain replaces that unknown.
    bias_mask = np.ones(count)
    bias_mask[references] = 0
    recurrent_matrix = matrix[is_recurrent][:, is_recurrent]
    system = (_build_identity(count) - recurrent_matrix) @ sparse.diags_array(bias_mask)
    system += sparse.csr_array(
        (np.ones(count), (np.arange(count), references[class_indices])), shape=(count, count)
    )
    gains = np.zeros(rewards.shape)
    gains[is_recurrent] = _solve_system(system, rewards[is_recurrent])[references[class_indices]]
    if len(references) == 1:
        gains[:] = gains[is_recurrent][0]
    elif not is_recurrent.all():
        gains[~is_recurrent] = _sum_transient_rewards(matrix, ~is_recurrent, matrix @ gains)
    return gains


def compute_total_reward(
    matrix: sparse.csr_array, rewards: Floats, start_probabilities: Floats
) -> float:
    """Return the expected undiscounted return, which is infinite if a recurrent class has a gain.

    Every state must be reachable, and termination must be an absorbing state.
    """
    _, is_recurrent = _find_communicating_classes(matrix)
    if rewards[is_recurrent].any():
        gains = compute_average_rewards(matrix, rewards)[is_recurrent]
        return -np.inf if gains.min() < 0 else np.inf if gains.max() > 0 else np.nan
    if is_recurrent.all():
        return 0.0
    values = _sum_transient_rewards(matrix, ~is_recurrent, rewards)
    return float(start_probabilities[~is_recurrent] @ values)


def _find_communicating_classes(matrix: sparse.csr_array) -> tuple[np.ndarray, Bools]:
    """Return each state's communicating class, and whether that class is recurrent."""
    _, labels = csgraph.connected_components(matrix, connection="strong")
    sources, targets = matrix.nonzero()
    return labels, ~np.isin(labels, labels[sources[labels[sources] != labels[targets]]])


def _sum_transient_rewards(
    matrix: sparse.csr_array, is_transient: Bools, rewards: Floats
) -> Floats:
    system = _build_identity(int(is_transient.sum())) - matrix[is_transient][:, is_transient]
    return _solve_system(system, rewards[is_transient])


def _build_identity(size: int) -> sparse.csr_array:
    return sparse.eye_array(size, format="csr")


def _solve_system(system: sparse.csr_array, right_side: Floats) -> Floats:
    if right_side.ndim == 2:
        return np.column_stack([_solve_system(system, column) for column in right_side.T])
    if len(right_side) > _MAX_DIRECT_STATES:
        solution, exit_code = linalg.gmres(system, right_side, rtol=1e-12, restart=40, maxiter=15)
        if not exit_code:
            return np.asarray(solution, dtype=np.float64)
    return np.asarray(linalg.spsolve(system.tocsc(), right_side), dtype=np.float64)
