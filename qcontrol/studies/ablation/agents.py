"""Build the named agents of an ablation from its arguments."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plants.errors import InputError, require_number
from qcontrol.learning.learners.agents import ExpectedSarsa, QLearning, Sarsa, TDAgent
from qcontrol.learning.learners.schedules import Exponential

DEFAULT_BASE = QLearning(learning_rate=0.1, discount=0.95, epsilon=0.1)
_N_STEP = 4
_MIN_EPSILON = 0.05
_AGENT_CLASSES = {"q": QLearning, "sarsa": Sarsa, "expected-sarsa": ExpectedSarsa}
_BOOLEAN_SETTINGS = ("double", "replay")


def build_agents(agents: Any, sweep: Any, base: object) -> dict[str, TDAgent]:
    """Return the agents that these arguments of `ablation` specify, by name."""
    base = DEFAULT_BASE if base is None else base
    if not isinstance(base, TDAgent):
        raise InputError(f"`base` must be a QLearning, Sarsa or ExpectedSarsa; got {base!r}.")
    if agents is None and sweep is None:
        double_agent = replace(base, double=True)
        n_step_agent = replace(double_agent, n_step=_N_STEP)
        return {
            "classic": base,
            "Double": double_agent,
            "Double + n-step": n_step_agent,
            "Double + n-step + replay": replace(n_step_agent, replay=True),
        }
    if isinstance(agents, Mapping):
        agents_by_name = {str(name): _parse_agent(spec, base) for name, spec in agents.items()}
    else:
        specs = [agents] if isinstance(agents, str | TDAgent) else list(agents or ())
        parsed_agents = [_parse_agent(spec, base) for spec in specs]
        agents_by_name = {_format_name(agent, parsed_agents): agent for agent in parsed_agents}
    for row in () if sweep is None else sweep:
        if np.shape(row) != (3,):
            raise InputError(
                f"Each entry of `sweep` must be a step size, a discount and a decay; got {row!r}."
            )
        step_size, discount, decay = row
        if require_number("The epsilon decay in `sweep`", decay, above=0) >= 1:
            raise InputError(
                f"The epsilon decay in `sweep` must be below 1, such as 0.995; got {decay:g}."
            )
        decay_episodes = max(round(math.log(_MIN_EPSILON, decay)), 1)
        epsilon = Exponential(1, _MIN_EPSILON, episodes=decay_episodes)
        agent = replace(base, learning_rate=step_size, discount=discount, epsilon=epsilon)
        agents_by_name[f"step size {step_size:g}, discount {discount:g}, decay {decay:g}"] = agent
    if not agents_by_name:
        raise InputError("`agents` and `sweep` must specify at least one agent; got none.")
    return agents_by_name


def _parse_agent(spec: object, base: TDAgent) -> TDAgent:
    """Return an agent unchanged, or apply text such as "sarsa,double,n_step=3" to `base`."""
    if isinstance(spec, TDAgent):
        return spec
    if not isinstance(spec, str):
        raise InputError(
            f"Each of `agents` must be a QLearning, Sarsa or ExpectedSarsa; got {spec!r}."
        )
    agent_class, settings = type(base), dict(vars(base))
    for token in spec.lower().replace(",", " ").split():
        name, _, value = token.partition("=")
        key = name.replace("-", "_")
        if token in _AGENT_CLASSES:
            agent_class = _AGENT_CLASSES[token]
        elif key in _BOOLEAN_SETTINGS and value in ("", "true", "false"):
            settings[key] = value != "false"
        else:
            try:
                settings[key] = float(value)
            except ValueError:
                key = ""
            if key not in vars(base):
                numeric_names = [name for name in vars(base) if name not in _BOOLEAN_SETTINGS]
                raise InputError(
                    f"`agents` accepts {', '.join(_AGENT_CLASSES)}, double, replay, or "
                    f"NAME=NUMBER for {', '.join(numeric_names)}; got {token!r}."
                )
    return agent_class(**settings)


def _format_name(agent: TDAgent, agents: Sequence[TDAgent]) -> str:
    """Name `agent` by its class and by the settings in which `agents` differ."""
    words = [type(agent).__name__]
    for field in dataclasses.fields(agent):
        value = getattr(agent, field.name)
        if value != field.default and any(getattr(other, field.name) != value for other in agents):
            text = f"{value:g}" if isinstance(value, float) else value
            words.append(field.name if value is True else f"{field.name}={text}")
    return " ".join(words)
