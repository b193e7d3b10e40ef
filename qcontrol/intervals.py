"""Standard errors, confidence intervals and paired tests.

`quantile` is the upper quantile of Student's t distribution: 0.975 gives a two-sided 95% interval.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from plants.arrays import Floats


def compute_standard_error(samples: Floats) -> Floats:
    """Return the standard error of the mean over axis 0. It is NaN for a single sample."""
    if len(samples) < 2:
        return np.full(samples.shape[1:], np.nan)
    return np.asarray(samples.std(axis=0, ddof=1) / math.sqrt(len(samples)))


def compute_half_width(
    standard_error: ArrayLike, degrees_of_freedom: float, quantile: float = 0.975
) -> Floats:
    """Return the half-width of Student's t interval for a given standard error."""
    return np.asarray(special.stdtrit(degrees_of_freedom, quantile) * np.asarray(standard_error))


def compute_mean_half_width(samples: Floats, quantile: float = 0.975) -> Floats:
    """Return the half-width of the interval of the mean over axis 0."""
    return compute_half_width(compute_standard_error(samples), len(samples) - 1, quantile)


def compute_ratio_half_width(ratio: float, numerators: Floats, denominators: Floats) -> float:
    """Return the 95% half-width of `ratio`, the ratio of two paired means, by the delta method."""
    if len(numerators) < 2 or not (scale := denominators.mean()):
        return math.nan
    residuals = numerators - ratio * denominators
    standard_error = residuals.std(ddof=1) / scale / len(residuals) ** 0.5
    return float(compute_half_width(standard_error, len(residuals) - 1))


def compute_two_way_half_width(costs: Floats, quantile: float = 0.975) -> float:
    """Return the half-width of the interval of the mean of `costs`, shape (seeds, episodes).

    Seeds and episodes both add variance, as in a two-way ANOVA with random effects. For a paired
    comparison, pass the difference of two such arrays.
    """
    seed_count, episode_count = costs.shape
    if min(seed_count, episode_count) == 1:
        return float(compute_mean_half_width(costs.ravel(), quantile))
    seed_means, episode_means = costs.mean(axis=1), costs.mean(axis=0)
    residuals = costs - seed_means[:, np.newaxis] - episode_means + costs.mean()
    # The residual variance is part of both marginal variances, and must count only once.
    residual_variance = (residuals**2).sum() / ((seed_count - 1) * (episode_count - 1) * costs.size)
    seed_variance = max(seed_means.var(ddof=1) / seed_count, residual_variance)
    episode_variance = max(episode_means.var(ddof=1) / episode_count - residual_variance, 0)
    # Each component has its own quantile: pooled degrees of freedom undercover with few seeds.
    critical_values = special.stdtrit([seed_count - 1, episode_count - 1], quantile)
    return math.sqrt(critical_values**2 @ [seed_variance, episode_variance])


def is_significantly_greater(costs: Floats, baseline_costs: Floats) -> bool:
    """Test whether `costs` exceed `baseline_costs`, by a paired one-sided test at the 5% level."""
    difference = costs - baseline_costs
    half_width = np.nan_to_num(compute_two_way_half_width(difference, 0.95))
    return bool(difference.mean() > half_width + 1e-9 * abs(baseline_costs.mean()))
