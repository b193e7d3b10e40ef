"""Control your own plant: a room heater that may be off, half on or fully on."""

import numpy as np

import plants
import qcontrol

TARGET = 21.0


def compute_heat_loss(temperature, outside):
    return 0.02 * (temperature - outside)


def step(parameters, state, action, disturbance):
    power, price = parameters
    temperature, radiator = state
    state[0] = temperature + radiator - compute_heat_loss(temperature, disturbance[0])
    state[1] = radiator + 0.3 * (power * action / 2 - radiator)
    return -abs(state[0] - TARGET) - price * action, False


def draw_initial_states(rng, count):
    return np.column_stack([rng.uniform(17, 24, count), np.zeros(count)])


room = plants.Plant(
    step,
    start=draw_initial_states,
    observed=[plants.Axis("temperature", 17, 24), plants.Axis("radiator", 0, 0.8)],
    actions=["off", "half", "full"],
    parameters=[0.8, 0.05],
    disturbance=lambda rng, count: rng.normal(5, 3, count),
    max_steps=200,
    terminates=False,
    name="Room",
)
plants.check_plant(room)

grid = qcontrol.Discretizer.over(room.observed, bins=[35, 8])
result = qcontrol.train(room, qcontrol.QLearning(discount=0.95), steps=3_000_000, grid=grid)

# A thermostat is a table too, so both are evaluated on the same disturbances.
thermostat = np.where(grid.centres()[:, 0] < TARGET, 2, 0)
print("learned:   ", result.evaluate())
print("thermostat:", qcontrol.evaluate(room, thermostat, grid=grid))
print("At 19 degrees with a cold radiator:", room.action_names[result.policy([19, 0])])
print(result.diagnose())
