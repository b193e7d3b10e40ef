"""A learned gain table beside the best fixed PID, on a first-order plant with dead time.

It learns briefly. Add --full for the default training budget.
"""

import sys

import plants
import qcontrol
from qcontrol.pid import simulate

process = plants.named_process("first-order")  # gain 1, lag 10, dead time 1
result = qcontrol.tune(plant=process, effort=1 if "--full" in sys.argv else 0.05)
print(result.summary())

print("\nIntegrated error for a step from 0.3 to 0.6, then a load:")
for name in ("simc", "fixed", "adaptive"):
    controller = result.controllers[name]
    response = simulate(process, controller, 60, start=0.3, setpoint=0.6, load={30: 0.15})
    print(f"  {name:9} {response.iae:.3f}")

result.save("out/adaptive_pid")
print("\nSee out/adaptive_pid/report.html")
