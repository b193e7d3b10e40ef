"""Control by tabular Q-learning on discretized continuous tasks."""

lazy from plants.errors import InputError
lazy from qcontrol.discretizer.grid import Discretizer
lazy from qcontrol.identification.fitting import fit
lazy from qcontrol.inventory.restocking import restock
lazy from qcontrol.learning.dynamic_programming.solver import solve
lazy from qcontrol.learning.evaluation import evaluate
lazy from qcontrol.learning.learners.agents import ExpectedSarsa, QLearning, Replay, Sarsa
lazy from qcontrol.learning.learners.rollouts import PairedRollouts
lazy from qcontrol.learning.learners.schedules import Exponential, Linear, VisitCount
lazy from qcontrol.learning.learners.sweeps import PairedSweeps
lazy from qcontrol.learning.offline.training import train_offline
lazy from qcontrol.learning.refinement import refine
lazy from qcontrol.learning.training import resume, train, train_many
lazy from qcontrol.loading import load
lazy from qcontrol.pid.export.exporter import export
lazy from qcontrol.pid.tuning.tuner import tune
lazy from qcontrol.studies.ablation.runner import ablation
lazy from qcontrol.studies.granularity.runner import granularity

__all__ = [
    "Discretizer",
    "ExpectedSarsa",
    "Exponential",
    "InputError",
    "Linear",
    "PairedRollouts",
    "PairedSweeps",
    "QLearning",
    "Replay",
    "Sarsa",
    "VisitCount",
    "ablation",
    "evaluate",
    "export",
    "fit",
    "granularity",
    "load",
    "refine",
    "restock",
    "resume",
    "solve",
    "train",
    "train_many",
    "train_offline",
    "tune",
]
