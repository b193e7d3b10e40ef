"""Resolve a study's `plant` argument to a plant or a task."""

import functools
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import plants
from plants.errors import InputError
from qcontrol.learning.learners.base import Agent
from qcontrol.studies.fingerprint import compute_fingerprint
from qcontrol.studies.tasks.base import Task
from qcontrol.studies.tasks.plant import PlantTask
lazy from plants.processes.registry import is_model
lazy from qcontrol.studies.tasks.inventory import create_inventory_task
lazy from qcontrol.studies.tasks.pid import PidTask

_PLANT_FACTORIES: dict[str, Callable[[], plants.Plant]] = {
    "cliff-walk": plants.CliffWalk,
    "grid-world": plants.GridWorld,
    "maximisation-bias": plants.MaximisationBias,
    "mountain-car": plants.MountainCar,
}
_PLANT_NAMES = ", ".join(_PLANT_FACTORIES)
_DEFAULT_TERMS: dict[str, Any] = {"lead_time": 2, "holding": 1.0, "shortage": 9.0}
_DEFAULT_DEMAND = "poisson:10"
_PYTHON_HINT = "In Python, pass any plant or Gymnasium environment."
_TASK_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """The arguments that define a task. Each worker builds the task from them once."""

    plant: Any
    agent: Agent | None = None
    ranges: Sequence[tuple[float, float]] | None = None
    actions: int | None = None
    demand: Any = None
    terms: Any = None
    cache_key: str = field(default_factory=lambda: secrets.token_hex(8))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskSpec) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def get_task(self) -> Task:
        """Return the task, which is built on first use in each process."""
        with _TASK_LOCK:
            return _build_task(self)


@functools.cache
def get_named_plant(name: str) -> plants.Plant:
    """Return a built-in plant."""
    if _normalize_name(name) not in _PLANT_FACTORIES:
        raise InputError(f"`plant` must be one of {_PLANT_NAMES}; got {name!r}. {_PYTHON_HINT}")
    return _PLANT_FACTORIES[_normalize_name(name)]()


def identify_plant(source: Any, name: str, get_definition: Callable[[], object]) -> dict[str, str]:
    """Return the saved identity of a plant: its name and, unless built in, its fingerprint."""
    if isinstance(source, str):
        return {"plant": _normalize_name(source)}
    return {"plant": name, "definition": compute_fingerprint(get_definition())}


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


@functools.lru_cache(maxsize=2)
def _build_task(spec: TaskSpec) -> Task:
    plant, demand, terms = spec.plant, spec.demand, spec.terms
    name = _normalize_name(plant) if isinstance(plant, str) else None
    label = name or type(plant).__name__
    if name != "inventory" and (demand is not None or terms):
        raise InputError(
            f'`demand` and the inventory parameters require `plant="inventory"`; got {label}.'
        )
    if name in _PLANT_FACTORIES or (name is None and not _has_fixed_agent(plant)):
        source = get_named_plant(name) if name else plant
        return PlantTask(source, spec.agent, spec.ranges, spec.actions)
    if spec.agent is not None or spec.ranges is not None:
        raise InputError(
            f"`agent` and `ranges` must be None for {label}: a PID or inventory task defines both."
        )
    if name == "inventory":
        demand = _DEFAULT_DEMAND if demand is None else demand
        if isinstance(demand, str):
            demand = plants.Demand.from_string(demand)
        if not isinstance(terms, plants.InventoryParameters):
            terms = plants.InventoryParameters(**_DEFAULT_TERMS | (terms or {}))
        return create_inventory_task(demand, terms)
    if isinstance(plant, plants.Inventory):
        return create_inventory_task(plant.demand, plant.terms)
    try:
        process = plant if name is None else plants.named_process(plant)
    except InputError as error:
        raise InputError(
            f"{error} A study also accepts inventory, {_PLANT_NAMES}. {_PYTHON_HINT}"
        ) from None
    return PidTask(process)


def _has_fixed_agent(plant: Any) -> bool:
    if isinstance(plant, plants.Plant):
        return isinstance(plant, plants.Inventory)
    return is_model(plant)
