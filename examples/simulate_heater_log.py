"""Write data/simulated_heater.csv: a step test of a simulated heater, not a measurement.

The heater is 0.7 exp(-12 s) / ((140 s + 1) (18 s + 1)) in degC per %, at 21 degC when off.
Its sensor has noise of 0.08 degC and reads to 0.05 degC.
"""

from pathlib import Path

import numpy as np

GAIN, SLOW_LAG, FAST_LAG, DEAD_TIME, AMBIENT = 0.7, 140.0, 18.0, 12.0, 21.0
STEPS = {30: 50.0, 600: 20.0, 1000: 70.0}  # the power from each time on

time = np.arange(0.0, 1501.0, 2.0)
power, temperature = np.zeros_like(time), np.full_like(time, AMBIENT)
for start, level in STEPS.items():
    elapsed = np.maximum(time - start - DEAD_TIME, 0)
    transient = (
        SLOW_LAG * np.exp(-elapsed / SLOW_LAG) - FAST_LAG * np.exp(-elapsed / FAST_LAG)
    ) / (SLOW_LAG - FAST_LAG)
    temperature += GAIN * (level - power[-1]) * (1 - transient)
    power[time >= start] = level
reading = np.round((temperature + np.random.default_rng(0).normal(0, 0.08, len(time))) * 20) / 20

np.savetxt(
    Path(__file__).parent / "data" / "simulated_heater.csv",
    np.column_stack([time, power, reading]),
    fmt="%g,%g,%.2f",
    header="Time (s),Heater (%),Temperature (degC)",
    comments="",
)
