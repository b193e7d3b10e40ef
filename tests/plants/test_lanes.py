import platform
import re

import numpy as np
import pytest

import plants
from plants.lanes import LANE_COUNT, allocate_lanes, compile_copying_lane_step, map_lanes


def step_cart(parameters, state, action, disturbance):
    state[1] += 0.1 * (parameters[0] * (action - 1) - state[0] + disturbance[0])
    state[0] += 0.1 * state[1]
    if state[0] > 1:
        state[0] = 1.0
        return -5.0, True
    return -(state[0] ** 2), False


@pytest.fixture(scope="module")
def cart():
    axis = plants.Axis("x", -1, 1)
    return plants.Plant(step_cart, start=[0, 0], observed=axis, actions=3, parameters=[2.0])


def create_batch(lane_count):
    rng = np.random.default_rng(lane_count)
    states, disturbances = allocate_lanes(2), allocate_lanes(1)
    actions, done_flags = allocate_lanes(2, dtype=np.int64)
    states[:], disturbances[:] = np.split(rng.normal(size=(3, LANE_COUNT)), [2])
    actions[:] = rng.integers(3, size=LANE_COUNT)
    return states, actions, disturbances, allocate_lanes(), done_flags


@pytest.mark.parametrize("lane_count", [0, 1, 7, LANE_COUNT])
def test_lane_step_matches_scalar_step_on_leading_lanes(cart, lane_count):
    batch, expected = create_batch(lane_count), create_batch(lane_count)
    compile_copying_lane_step(cart.step, 1, 2, 1)(cart.parameters, *batch, lane_count)
    map_lanes(step_cart, lane_count, (cart.parameters,), expected[:3], expected[3:])
    for values, expected_values in zip(batch, expected, strict=True):
        np.testing.assert_allclose(values, expected_values, rtol=1e-15)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="matches x86 instructions")
def test_lane_step_is_vectorized_for_user_step(cart):
    step_lanes = compile_copying_lane_step(cart.step, 1, 2, 1)
    step_lanes(cart.parameters, *create_batch(1), 1)
    assert re.search(r"mulpd", *step_lanes.inspect_asm().values())


def test_lane_step_keeps_lanes_separate_with_variable_index():
    def step(parameters, state, action, disturbance):
        state[action & 1] += disturbance[0]
        return state[0] - state[1], False

    plant = plants.Plant(step, start=[0, 0], observed=plants.Axis("x", -1, 1), actions=3)
    batch, expected = create_batch(LANE_COUNT), create_batch(LANE_COUNT)
    compile_copying_lane_step(plant.step, 0, 2, 1)(plant.parameters, *batch, LANE_COUNT)
    map_lanes(step, LANE_COUNT, (plant.parameters,), expected[:3], expected[3:])
    np.testing.assert_array_equal(np.vstack(batch), np.vstack(expected))


def test_lane_step_checks_bounds_for_user_step(cart):
    with pytest.raises(IndexError):
        compile_copying_lane_step(cart.step, 0, 2, 1)(np.zeros(0), *create_batch(8), 8)


def test_allocate_lanes_aligns_to_cache_line():
    assert all(allocate_lanes(count).ctypes.data % 64 == 0 for count in range(1, 9))
