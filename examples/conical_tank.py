"""Level control in a cone, which is fast when nearly empty and slow when full.

A fixed PID must be detuned for the lowest level. A gain schedule, or a learned table that observes
the level, need not be. It learns briefly. Add --full for the default training budget.
"""

import sys

import plants
import qcontrol
from qcontrol.pid import simulate

tank = plants.named_process("conical-tank")
result = qcontrol.tune(plant=tank, effort=1 if "--full" in sys.argv else 0.05)
print(result.summary())

names = ("fixed", "scheduled", "adaptive")
print("\nIntegrated error for a step of 0.1\nfrom", *(f"{name:>10}" for name in names))
for level in (0.2, 0.45, 0.7):
    responses = (
        simulate(tank, result.controllers[name], 120, start=level, setpoint=level + 0.1)
        for name in names
    )
    print(f"{level:4.2f}", *(f"{response.iae:10.3f}" for response in responses))

result.save("out/conical_tank")
print("\nSee out/conical_tank/report.html")
