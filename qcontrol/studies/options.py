"""The options of `granularity` and `ablation`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from plants.errors import InputError
from qcontrol.options import Option, Seed
lazy from plants.inventory.demand import Demand
lazy from plants.inventory.dynamics import InventoryParameters
lazy from qcontrol.discretizer.grid import Discretizer
lazy from qcontrol.learning.learners.agents import TDAgent
lazy from qcontrol.learning.learners.base import Agent
lazy from qcontrol.storage import PathLike

type OptionalPath = PathLike | None
type OptionalAgent = Agent | None
type OptionalTDAgent = TDAgent | None
type OptionalGrid = Discretizer | None
type AgentCollection = Mapping[str, TDAgent] | Sequence[TDAgent | str] | None
type DemandSpec = Demand | str | None
type InventorySpec = InventoryParameters | Mapping[str, Any] | None

SeedCount = Annotated[int, Option("The number of runs of each setting, starting at `seed`.", "N")]


def _split_words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _parse_numbers(name: str, text: str) -> list[float]:
    try:
        return [float(word) for word in _split_words(text)]
    except ValueError:
        raise InputError(
            f"`{name}` must be comma-separated numbers, such as 10,1; got {text!r}."
        ) from None


def _parse_bins(text: str) -> list[int | tuple[int, ...] | str]:
    bins: list[int | tuple[int, ...] | str] = []
    for word in _split_words(text):
        if word == "auto":
            bins.append(word)
        elif re.fullmatch(r"-?[0-9]{1,18}(x[0-9]{1,18})*", word):
            counts = tuple(map(int, word.split("x")))
            bins.append(counts if len(counts) > 1 else counts[0])
        else:
            raise InputError(f"`bins` must be integers, such as 3,9,15x7x3,auto; got {word!r}.")
    return bins


def _declare_list(help: str, parse: Callable[[str], object], python_help: str = "") -> Option:
    """Return an option that the command reads as one comma-separated list."""
    return Option(help, "LIST", cli_type=str, parse=parse, python_help=python_help)


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """The options of every study."""

    seed: Seed = 0
    out: Annotated[
        OptionalPath,
        Option(
            "A directory in which each run is recorded as it finishes. The same call resumes "
            "from it, and `qcontrol.load` opens it once the study is finished.",
            python_only=True,
        ),
    ] = None
    workers: Annotated[
        int | None,
        Option(
            "The number of concurrent runs. By default one for each core.",
            "N",
            python_help="The results do not depend on it.",
        ),
    ] = None
    scheduler: Annotated[
        str | None, Option("The address of a Dask scheduler to run on.", "ADDRESS")
    ] = None
    progress: Annotated[bool, Option("Show a progress bar.", python_only=True)] = True


@dataclass(frozen=True, kw_only=True)
class GranularityOptions(StudyOptions):
    """The parameters of `granularity`."""

    plant: Annotated[
        Any,
        Option(
            "The name of a built-in; a plant or Gymnasium environment; a process or "
            "python-control system, for the gain table of a PID; or a function from an action "
            "count to a plant or environment."
        ),
    ] = field(kw_only=False)
    bins: Annotated[
        Any,
        _declare_list(
            "Bucket counts: for all axes, per axis, or automatic, such as 3,9,15x7x3,auto.",
            _parse_bins,
            'In Python each entry is an int, a tuple with one count per axis, or "auto".',
        ),
    ] = None
    spacing: Annotated[
        str | Sequence[str] | None,
        _declare_list("Bucket spacings: any of uniform,log,quantile.", _split_words),
    ] = None
    clip: Annotated[
        float | Sequence[float] | None,
        _declare_list(
            "Scale factors of the clipping range, such as 0.25,1. By default 1.",
            partial(_parse_numbers, "clip"),
        ),
    ] = None
    actions: Annotated[
        int | Sequence[int] | None,
        _declare_list(
            "Action resolutions: the number of multipliers on kp, or of order sizes.",
            partial(_parse_numbers, "actions"),
            "If `plant` is a function, its arguments.",
        ),
    ] = None
    steps: Annotated[
        int | Sequence[int] | None,
        _declare_list("Training budgets, such as 1e6,1e7.", partial(_parse_numbers, "steps")),
    ] = None
    seeds: SeedCount = 5
    episodes: Annotated[
        int | None, Option("The number of evaluation episodes, common to all runs.", "N")
    ] = None
    agent: Annotated[
        OptionalAgent,
        Option("The agent for a plant or environment. By default QLearning().", python_only=True),
    ] = None
    ranges: Annotated[
        Sequence[tuple[float, float]] | None,
        Option(
            "The range of each axis of a plant or environment. Required if one is unbounded.",
            python_only=True,
        ),
    ] = None
    demand: Annotated[
        DemandSpec, Option("The inventory's demand. By default poisson:10.", "MODEL", cli_type=str)
    ] = None
    terms: Annotated[
        InventorySpec,
        Option(
            "The inventory's parameters. By default lead time 2, holding 1 and shortage 9.",
            python_only=True,
        ),
    ] = None
    deep: Annotated[
        str | Sequence[str],
        _declare_list("Networks to add as rows: dqn,ppo. Requires the deep extra.", _split_words),
    ] = ()
    deep_steps: Annotated[
        int | Sequence[int] | None,
        _declare_list(
            "The networks' training budgets. By default 50000.",
            partial(_parse_numbers, "deep_steps"),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class AblationOptions(StudyOptions):
    """The parameters of `ablation`."""

    plant: Annotated[
        Any,
        Option(
            "cliff-walk, grid-world, maximisation-bias or mountain-car. By default cliff-walk.",
            "NAME",
            cli_type=str,
            flag="--plant",
            python_help="Any plant or Gymnasium environment is also accepted.",
        ),
    ] = field(default="cliff-walk", kw_only=False)
    agents: Annotated[
        AgentCollection,
        Option(
            "The agents to compare, each such as sarsa,double,n_step=3.",
            "TEXT",
            cli_type=list[str],
            flag="--agent",
            python_help="Text modifies `base`. Agent objects are also accepted, in a sequence or "
            "in a mapping by name.",
        ),
    ] = field(default=None, kw_only=False)
    sweep: Annotated[
        Sequence[Sequence[float]] | None,
        Option(
            "A step size, a discount and an epsilon decay, for each agent of a parameter sweep.",
            "A,G,D",
            cli_type=list[str],
            parse=lambda rows: [_parse_numbers("sweep", row) for row in rows],
            python_help="Epsilon is multiplied by the decay in each episode, from 1 down to 0.05.",
        ),
    ] = None
    base: Annotated[
        OptionalTDAgent,
        Option(
            "The QLearning, Sarsa or ExpectedSarsa that the options are added to. By default "
            "Q-learning with step size 0.1, discount 0.95 and epsilon 0.1.",
            python_only=True,
        ),
    ] = None
    seeds: SeedCount = 30
    # The command reads both lengths as floats, to accept 1e5.
    episodes: Annotated[
        int | None, Option("The length of a run in episodes. By default 1000.", "N", cli_type=float)
    ] = None
    steps: Annotated[
        int | None,
        Option("The length of a run in steps, instead of `episodes`.", "N", cli_type=float),
    ] = None
    grid: Annotated[OptionalGrid, Option("As for `train`.", python_only=True)] = None
