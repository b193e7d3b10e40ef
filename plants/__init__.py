"""Simulated systems: processes, inventories and grid worlds, each a deterministic step."""

lazy from plants.base import Plant
lazy from plants.classic import MaximisationBias, MountainCar
lazy from plants.errors import InputError
lazy from plants.grid_world import CliffWalk, GridWorld
lazy from plants.inventory.demand import Demand
lazy from plants.inventory.dynamics import InventoryParameters
lazy from plants.inventory.plant import Inventory
lazy from plants.outcomes import Outcomes
lazy from plants.processes.base import OperatingConditions
lazy from plants.processes.linear import LinearProcess
lazy from plants.processes.nonlinear import NonlinearProcess
lazy from plants.processes.registry import named_process
lazy from plants.protocol import RUNNING, TERMINATED, TRUNCATED, Axis
lazy from plants.validation import check_plant

__all__ = [
    "RUNNING",
    "TERMINATED",
    "TRUNCATED",
    "Axis",
    "CliffWalk",
    "Demand",
    "GridWorld",
    "InputError",
    "Inventory",
    "InventoryParameters",
    "LinearProcess",
    "MaximisationBias",
    "MountainCar",
    "NonlinearProcess",
    "OperatingConditions",
    "Outcomes",
    "Plant",
    "check_plant",
    "named_process",
]
