import numpy as np
import pytest

from plants import Axis, InputError, Plant, check_plant
from qcontrol import solve, train


def build_plant(step, **options):
    settings = {"start": [0], "observed": [Axis("x", 0, 3, whole=True)], "actions": 2}
    return Plant(step, **settings | options)


def get_entry(values, index):
    return values[index]


def step_with_defect(parameters, state, action, disturbance):
    """Exhibit the defect selected by parameters[0], so that all cases share one compilation."""
    defect = parameters[0]
    state[0] = 0.5 if defect == 1 else np.nan if defect == 2 else action
    if defect == 3:
        parameters[1] += 1
    if defect == 4:
        disturbance[0] += 1
    reward = get_entry(parameters, 2) if defect == 5 else np.inf if defect == 6 else 0
    return reward, 9 if defect == 7 else 1


@pytest.fixture(scope="module")
def compiled_step():
    return build_plant(step_with_defect).step


@pytest.mark.parametrize(
    ("defect", "options", "message"),
    [
        (1, {}, "must be an integer; got 0.5"),
        (2, {}, "NaN at step 1"),
        (3, {}, "modifies `parameters`"),
        (4, {}, "modifies its disturbance"),
        (5, {}, "out of range.*parameters 2,"),
        (6, {}, "reward.*finite; got inf"),
        (7, {}, "second return value.*got 9"),
        (0, {"terminates": False}, "terminates=False"),
        (0, {"observed": [Axis("x", 0, 1), Axis("y", 0, 1)]}, "at least 2 entries.*got 1"),
        (0, {"observed": [("x", 0, 1)]}, "Axis"),
        (0, {"disturbance": lambda rng, count: rng.random()}, "count rows"),
        (0, {"disturbance": lambda rng: rng.random()}, r"\(rng, count\)"),
        (0, {"start": {"x": 0}}, "must be numbers"),
        (0, {"actions": [-1, 1]}, "action's index"),
        (0, {"disturbance": lambda rng, count: np.random.default_rng().random(count)}, "same seed"),
    ],
)
def test_train_rejects_defective_plant(compiled_step, defect, options, message):
    with pytest.raises(InputError, match=message):
        train(build_plant(compiled_step, parameters=[defect, 0], **options))


def test_solve_rejects_defective_plant(compiled_step):
    with pytest.raises(InputError, match=r"must be an integer; got 0\.5"):
        solve(build_plant(compiled_step, parameters=[1, 0]))


def step_with_random_draw(parameters, state, action, disturbance):
    return np.random.random(), False  # noqa: NPY002


def step_with_rebound_state(parameters, state, action, disturbance):
    state = state[:1]
    return state[0], False


def step_with_returned_state(parameters, state, action, disturbance):
    return state, 0.0, False


def step_with_float_index(parameters, state, action, disturbance):
    return parameters[state[0]], False


def step_with_array_assignment(parameters, state, action, disturbance):
    state[0] = disturbance
    return 0.0, False


def step_with_bool_conversion(parameters, state, action, disturbance):
    return float(action == 0), False


def step_with_name_comparison(parameters, state, action, disturbance):
    return 1.0 * (action == "1"), False


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (step_with_random_draw, "draws random numbers"),
        (step_with_rebound_state, "never modifies its state"),
        (step_with_returned_state, "returns another type"),
        (step_with_float_index, r"test_validation.py, line \d+.*int\(state"),
        (step_with_array_assignment, r"disturbance\[0\]"),
        (step_with_bool_conversion, r"1.0 \*"),
        (step_with_name_comparison, "Compare with 1"),
        (get_entry, "signature must be"),
        (3, "Python function"),
    ],
)
def test_check_plant_rejects_invalid_step_function(step, message):
    with pytest.raises(InputError, match=message):
        check_plant(build_plant(step))


def test_train_accepts_step_with_helpers_closures_and_integer_rewards():
    goal_reward = 7

    def compute_next_position(position, action):
        return max(position + 2 * action - 1, 0)

    def step(parameters, state, action, disturbance):
        state[0] = compute_next_position(state[0], action)
        return goal_reward if state[0] == 3 else -1, state[0] == 3

    assert train(build_plant(step), steps=2000).evaluate().mean == 5


def test_plant_compiles_step_with_lazy_imports():
    namespace = {}
    exec(
        "lazy import math\n"
        "def step(parameters, state, action, disturbance):\n"
        "    return math.sqrt(4.0), True\n",
        namespace,
    )
    plant = build_plant(namespace["step"])
    assert plant.step(plant.parameters, np.zeros(1), 0, np.zeros(1)) == (2, 1)


def test_check_plant_rejects_plant_class():
    with pytest.raises(InputError, match=r"`plant` must be a plants\.Plant"):
        check_plant(Plant)
