"""The result of a closed-loop simulation."""

from dataclasses import dataclass

import numpy as np
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from plants.arrays import Floats
from qcontrol.pid.simulation.metrics import StepMetrics, compute_step_metrics
from qcontrol.reporting.figures import GREY, FigureSpec


@dataclass(frozen=True)
class Response:
    """The signals of a closed loop, one value per sample. They are NaN once the loop diverges.

    Attributes
    ----------
    dt : float
    output, measurement : ndarray
        The process output, and the sensor's reading of it.
    setpoint : ndarray
    control : ndarray
        The controller output, held until the next sample.
    """

    dt: float
    output: Floats
    measurement: Floats
    setpoint: Floats
    control: Floats

    @property
    def time(self) -> Floats:
        """The time of each sample, from 0."""
        return np.linspace(0, self.dt * (len(self.output) - 1), len(self.output))

    @property
    def iae(self) -> float:
        """The integrated absolute error."""
        return float(np.trapezoid(np.abs(self.setpoint - self.output), dx=self.dt))

    def metrics(self) -> StepMetrics:
        """Return the metrics of the first setpoint step."""
        boundaries = np.flatnonzero(np.diff(self.setpoint, append=np.inf)) + 1
        is_delayed = len(boundaries) > 1 and np.isclose(self.setpoint[0], self.output[0])
        step = slice(boundaries[0], boundaries[1]) if is_delayed else slice(0, boundaries[0])
        return compute_step_metrics(self.time[step], self.output[step], self.setpoint[step][0])

    def to_pandas(self) -> pd.DataFrame:
        """Return a DataFrame with one row per sample."""
        return pd.DataFrame(
            {
                "time": self.time,
                "setpoint": self.setpoint,
                "output": self.output,
                "measurement": self.measurement,
                "control": self.control,
            }
        )

    def plot(self) -> Figure:
        """Plot the process output above the controller output."""

        def draw_signals(figure: Figure) -> None:
            output_axes, control_axes = figure.subplots(2, sharex=True)
            output_axes.step(self.time, self.setpoint, "--", where="post", color=GREY)
            output_axes.plot(self.time, self.output)
            output_axes.set_ylabel("process output")
            control_axes.step(self.time, self.control, where="post")
            control_axes.set(xlabel="time", ylabel="controller output")

        return FigureSpec(draw_signals, size=(9, 4.5)).create_figure()
