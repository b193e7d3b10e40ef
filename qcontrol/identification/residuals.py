"""Residual analysis: autocorrelation, sensor noise and confidence intervals."""

import itertools
import math

import numpy as np
from scipy import fft, linalg

from plants.arrays import Floats
from qcontrol.intervals import compute_half_width

MAX_MODEL_ERROR = 0.15  # of `compute_model_error`, for a fit that is not poor
_MAX_AUTOREGRESSION_ORDER = 20
_MAX_DISCRETE_LEVELS = 8


def fit_whitening_filter(residual: Floats) -> tuple[Floats, float]:
    """Fit a Yule-Walker autoregression, with the order selected by BIC.

    Return the coefficients of its whitening filter, and the innovation variance.
    """
    count = len(residual)
    lags = range(min(_MAX_AUTOREGRESSION_ORDER, count // 8) + 1)
    covariance = np.array([residual[lag:] @ residual[: count - lag] for lag in lags]) / count
    covariance[0] = covariance[0] * (1 + 1e-9) + 1e-300
    fits = [(np.ones(1), float(covariance[0]))]
    for order in lags[1:]:
        weights = linalg.solve_toeplitz(covariance[:order], covariance[1 : order + 1])
        variance = covariance[0] - weights @ covariance[1 : order + 1]
        fits.append((np.concatenate([[1.0], -weights]), float(variance)))
    return min(fits, key=lambda fit: count * math.log(fit[1]) + len(fit[0]) * math.log(count))


def compute_effective_sample_size(residual: Floats) -> float:
    """Return the equivalent number of independent samples, for low-frequency effects."""
    coefficients, innovation_variance = fit_whitening_filter(residual)
    inflation = innovation_variance / coefficients.sum() ** 2 / (np.mean(residual**2) + 1e-300)
    return float(np.clip(len(residual) / inflation, min(10, len(residual)), len(residual)))


def compute_parameter_half_widths(
    jacobian: Floats, residual: Floats, gradients: Floats, ridge: Floats | float = 0.0
) -> Floats:
    """Return 95% half-widths of derived quantities, by the delta method under autocorrelation.

    A row of `jacobian` is the simulation's derivative by one parameter, and a row of `gradients`
    is one quantity's gradient. `ridge` is the penalty on each parameter.
    """
    norms = np.linalg.norm(jacobian, axis=1) + 1e-100
    normalized = jacobian / norms[:, np.newaxis]
    information = normalized @ normalized.T + np.diag(1e-12 + ridge / norms**2)
    influence = np.linalg.solve(information, (gradients / norms).T).T @ normalized
    coefficients, innovation_variance = fit_whitening_filter(residual)
    size = fft.next_fast_len(2 * len(residual), real=True)
    filtered = fft.irfft(fft.rfft(influence, size) / np.abs(fft.rfft(coefficients, size)), size)
    # The fit absorbs the lowest frequencies of the noise, so the residuals understate them.
    sample_size = compute_effective_sample_size(residual)
    degrees_of_freedom = max(sample_size - len(normalized), 3)
    variance = innovation_variance * (filtered**2).sum(axis=1) * sample_size / degrees_of_freedom
    return compute_half_width(np.sqrt(variance), degrees_of_freedom)


def compute_model_error(rmse: float, noise: float, output: Floats) -> float:
    """Return the error in excess of the noise, relative to the output's standard deviation."""
    return math.sqrt(max(rmse**2 - noise**2, 0)) / float(np.std(output))


def estimate_sensor_noise(residual: Floats, output: Floats) -> float:
    """Return the standard deviation of the sensor noise, excluding low-frequency model error.

    Second differences remove smooth components. Their spacing doubles until the estimate
    converges, which includes noise that is filtered or held for several samples.
    """
    spacings = [
        spacing for spacing in (1, 2, 4, 8, 16, 32) if spacing == 1 or 20 * spacing < len(residual)
    ]

    def compute_roughness(values: Floats, spacing: int) -> float:
        differences = values[2 * spacing :] - 2 * values[spacing:-spacing] + values[: -2 * spacing]
        return float(np.std(differences)) / 6**0.5

    # A noisy input makes the simulation rough, but sensor noise must also be in the output.
    estimates = [
        min(compute_roughness(residual, spacing), compute_roughness(output, spacing))
        for spacing in spacings
    ]
    converged = (narrow for narrow, wide in itertools.pairwise(estimates) if wide < 1.15 * narrow)
    residual_deviation = float(np.std(residual))
    levels = np.unique(output)
    # Few distinct levels indicate a commanded signal, such as an input selected as the output.
    is_quantized = len(levels) > _MAX_DISCRETE_LEVELS
    quantization = float(np.diff(levels).min()) / 12**0.5 if is_quantized else 0.0
    # Quantization is invisible at steady state, but an exact ramp has uniform increments too.
    return max(
        min(next(converged, estimates[0]), residual_deviation),
        min(quantization, 5 * residual_deviation),
    )
