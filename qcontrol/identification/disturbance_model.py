"""An ARMA model of the disturbances, whose inverse whitens the residuals of a closed-loop fit."""

import math
from dataclasses import dataclass

import numpy as np
lazy from scipy import signal

from plants.arrays import Floats
from qcontrol.identification.residuals import fit_whitening_filter

_TRANSIENT_ROWS = 2


@dataclass(frozen=True, eq=False)
class Prefilter:
    """A monic, causal filter: the inverse of a disturbance model, and that model's BIC."""

    numerator: Floats
    denominator: Floats
    bic: float = math.inf

    def filter_signals(self, signals: Floats) -> Floats:
        """Filter along the last axis from a zero state, and drop the first rows."""
        filtered = signal.lfilter(self.numerator, self.denominator, signals)
        return np.asarray(filtered[..., _TRANSIENT_ROWS:])


def fit_prefilter(residual: Floats) -> Prefilter:
    """Return the filter that whitens `residual` best, by BIC.

    It is a high-pass filter of order 0 to 2, then an autoregression. An autoregression alone would
    need hundreds of terms for a slow disturbance under white sensor noise.
    """
    count = len(residual)
    poles = np.exp(-(0.4 ** np.arange(math.log(count / 4, 2.5))))
    high_passes = [Prefilter(np.ones(1), np.ones(1))] + [
        Prefilter(*np.array([np.poly([1.0] * order), np.poly([pole] * order)]))
        for order in (1, 2)
        for pole in poles
    ]

    def add_autoregression(high_pass: Prefilter) -> Prefilter:
        filtered, constant = high_pass.filter_signals(np.array([residual, np.ones(count)]))
        filtered = filtered - constant * (constant @ filtered) / (constant @ constant)
        coefficients, variance = fit_whitening_filter(filtered)
        parameter_count = len(coefficients) + (len(high_pass.numerator) > 1)
        bic = count * math.log(variance) + parameter_count * math.log(count)
        return Prefilter(np.convolve(high_pass.numerator, coefficients), high_pass.denominator, bic)

    return min(map(add_autoregression, high_passes), key=lambda prefilter: prefilter.bic)
