"""Canonical text and fingerprints of plants and agents, by which a directory identifies its study.

Only the user's choices are included: values, and the source of the user's functions. This
project's code, defaults and random streams are excluded, as a later release may change them.
The text is part of saved format 1.
"""

import ast
import dataclasses
import dis
import functools
import hashlib
import inspect
import numbers
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np

from plants.arrays import Floats
from plants.base import Outcomes, Plant
from plants.inventory.demand import Demand
from plants.jit import get_referenced_names, is_built_in
from plants.user_code import iterate_user_code
from qcontrol.learning.simulation.actions import ActionSet
from qcontrol.learning.simulation.stateful_plant import StatefulPlant, flatten_observation
from qcontrol.studies.fingerprint_keys import get_class_name, rename_to_keys
lazy from qcontrol.learning.simulation.gymnasium_plant import EnvironmentPlant

_PROJECT_PACKAGES = {"plants", "qcontrol"}
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_DATA_TYPES = numbers.Number, str, tuple, list, dict, np.ndarray
_PROBE_STEPS = 200


def compute_fingerprint(value: object) -> str:
    """Return a short hash of the canonical text of `value`."""
    return _hash_bytes(describe_value(value).encode(errors="backslashreplace"))


def describe_value(value: object) -> str:
    """Return canonical text, which is the same in every process for equally defined values."""
    return _Describer().describe_value(value)


class _Describer:
    def __init__(self) -> None:
        self._visited: dict[int, object] = {}  # breaks reference cycles

    def describe_value(self, value: Any) -> str:
        if value is None or isinstance(value, bool | np.bool_ | str | bytes):
            return str(value)
        if isinstance(value, numbers.Real):
            return str(int(value)) if isinstance(value, numbers.Integral) else f"{value:.15g}"
        if id(value) in self._visited:
            return "..."
        self._visited[id(value)] = value
        text = self._describe_compound(value)
        if not callable(value):  # equal data must give equal text, whether or not it is shared
            del self._visited[id(value)]
        return text

    def _describe_compound(self, value: Any) -> str:
        describe = self.describe_value
        if isinstance(value, Mapping):
            return ", ".join(f"{describe(key)}={describe(value[key])}" for key in value)
        if isinstance(value, list | tuple | range):
            return f"[{', '.join(map(describe, value))}]"
        if isinstance(value, set | frozenset):
            return describe(sorted(map(describe, value)))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, property):
            return describe(value.fget)
        if isinstance(value, type):
            user_classes = filter(_is_user_defined, value.__mro__)
            members = [_get_members(cls, "__init__") for cls in user_classes]
            return get_class_name(value) + (describe(members) if members else "")
        if hasattr(value, "__array__"):
            return self._describe_array(np.asarray(value))
        if isinstance(value, MethodType):
            return describe([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            return describe([value.func, value.args, value.keywords])
        if callable(value) and isinstance(function := inspect.unwrap(value), FunctionType):
            return describe(_get_function_parts(function))
        if isinstance(value, StatefulPlant):
            return describe(_get_environment_parts(cast(EnvironmentPlant, value)))
        if isinstance(value, Plant):
            return describe(_get_plant_parts(value))
        if isinstance(value, Outcomes):
            return describe([value.values, value.probabilities])
        if isinstance(value, Demand):  # the truncation of its tail is not the user's choice
            moments = [value.probabilities @ value.values**power for power in (1, 2, 3)]
            return describe([f"{moment:.6g}" for moment in np.concatenate(moments)])
        name = getattr(value, "__name__", type(value))
        return f"{describe(name)}({describe(_get_attributes(value))})"

    def _describe_array(self, values: Any) -> str:
        if values.dtype.kind not in "biuf":
            return self.describe_value(values.tolist())
        with np.errstate(over="ignore"):  # float32 hides rounding differences between machines
            return _hash_bytes(str(values.shape).encode() + values.astype("<f4").tobytes())


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_user_defined(definition: Any) -> bool:
    """Return whether a function, class or module is from neither a library nor this project."""
    module_name = getattr(definition, "__module__", definition.__name__) or ""
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    is_bundled = module_name.split(".")[0] in _PROJECT_PACKAGES | sys.stdlib_module_names
    return not (is_bundled or _INSTALL_DIRECTORIES.intersection(path.parts))


def _get_members(value: object, *special_names: str) -> dict[str, Any]:
    """Return the namespace of `value` by key, with no dunder names but `special_names`."""
    members = rename_to_keys(type(value), getattr(value, "__dict__", {}))
    return {key: members[key] for key in members if key[:2] != "__" or key in special_names}


def _get_attributes(value: Any) -> dict[str, Any]:
    """Return a user's object's members, a dataclass's non-default fields, or else public data."""
    if _is_user_defined(type(value)):
        return _get_members(value)
    if not dataclasses.is_dataclass(value):
        return {
            key: member
            for key, member in _get_members(value).items()
            if key[0] != "_" and isinstance(member, _DATA_TYPES)
        }
    non_default_fields = {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if describe_value(getattr(value, field.name)) != describe_value(field.default)
    }
    return rename_to_keys(type(value), non_default_fields)


def _get_plant_parts(plant: Plant) -> list[object]:
    """Return a plant's interface, its step's source and, if it is a user's subclass, its class."""
    parts: list[object] = [plant.name, plant.observed, plant.action_names, plant.max_steps]
    parts += [plant.parameters, plant.start, plant.disturbance, plant.step, plant.allowed]
    parts += map(_normalize_code, iterate_user_code(plant.step))  # even from an installed package
    if _is_user_defined(type(plant)):
        parts += [type(plant), _get_members(plant)]
    return parts


def _get_function_parts(function: FunctionType) -> list[object]:
    """Return a function's closure values and, if it is the user's, its code and globals."""
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    if not _is_user_defined(function):
        return closure_values if is_built_in(function) else [function.__name__]
    code, scope = function.__code__, function.__globals__
    global_values = [scope[name] for name in sorted(_find_global_names(code)) if name in scope]
    modules = [value for value in global_values if isinstance(value, ModuleType)]
    for namespace in map(vars, filter(_is_user_defined, modules)):
        global_values += [
            namespace[name] for name in sorted(get_referenced_names(code)) if name in namespace
        ]
    defaults = function.__defaults__, function.__kwdefaults__
    return [_normalize_code(code), *defaults, closure_values, global_values]


def _find_global_names(code: CodeType) -> set[str]:
    instructions = dis.get_instructions(code)
    names = {load.argval for load in instructions if load.opname == "LOAD_GLOBAL"}
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return names.union(*map(_find_global_names, nested))


def _normalize_code(code: CodeType) -> object:
    """Return the source without comments or layout, or the bytecode if there is no source."""
    try:
        source = textwrap.dedent(inspect.getsource(code))
    except OSError:
        constants = [
            _normalize_code(constant) if isinstance(constant, CodeType) else constant
            for constant in code.co_consts
        ]
        return code.co_code, code.co_names, constants
    try:
        return ast.unparse(ast.parse(source))
    except SyntaxError:  # the source line of a lambda need not be a statement
        return source


def _get_environment_parts(plant: EnvironmentPlant) -> list[object]:
    """Return an environment's arguments, its user-defined layers and a probe trajectory.

    Gymnasium's environments store their constants with their state, so only a trajectory reveals
    a changed constant. Whatever differs between two probes is state, and is excluded.
    """
    layers: list[Any] = [plant.environment]
    while layers[-1] is not layers[-1].unwrapped:
        layers.append(layers[-1].env)
    user_layers = [layer for layer in layers if _is_user_defined(type(layer))]

    def describe_probe() -> list[str]:
        trajectory = _run_probe(plant)
        members = [item for layer in user_layers for item in _get_members(layer).items()]
        data_members = [item for item in members if isinstance(item[1], _DATA_TYPES)]
        return [describe_value(trajectory), *map(describe_value, data_members)]

    pairs = zip(describe_probe(), describe_probe(), strict=False)
    invariants = [first for first, second in pairs if first == second]
    arguments = getattr(layers[-1].spec, "kwargs", {})
    user_classes = list(map(type, user_layers))
    return [plant.name, arguments, plant.time_limit, plant.action_names, user_classes, invariants]


def _run_probe(plant: EnvironmentPlant) -> Floats:
    """Return the observations, rewards and done flags under a fixed action sequence."""
    environment: Any = plant.environment
    trajectory, is_done, action_set = [], True, ActionSet.from_plant(plant)
    for step in range(_PROBE_STEPS):
        if is_done:
            info = environment.reset(seed=step)[1]
        mask = info.get("action_mask")
        allowed_actions = np.arange(plant.action_count)
        if mask is not None:
            allowed_actions = allowed_actions[action_set.parse_mask(mask, "The action_mask")]
        action = action_set.get_action(allowed_actions[step * step // 7 % len(allowed_actions)])
        observation, reward, *done_flags, info = environment.step(action)
        is_done = any(done_flags)
        trajectory += [*flatten_observation(observation), reward, is_done]
    return np.array(trajectory, dtype=np.float64)
