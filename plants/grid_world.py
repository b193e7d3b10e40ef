"""Grid worlds defined by a text map."""

from collections.abc import Sequence

import numpy as np

from plants.arrays import Floats
from plants.base import Axis, Outcomes, Plant
from plants.errors import InputError, require_integer, require_number
from plants.jit import kernel

ACTION_OFFSETS = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
MAX_CELLS = 4_000_000
_SYMBOLS = {"S": "start", "G": "goal", ".": "floor", "#": "wall", "C": "cliff", "H": "hole"}
_ALIASES = str.maketrans("Fsgchf", ".SGCH.")  # Gymnasium's maps use F for the floor
_DEFAULT_MAP = ("S....", ".#.#.", "..#..", ".#...", "....G")
_CLIFF_MAP = ("............", "............", "............", "SCCCCCCCCCCG")


@kernel
def _step_grid_world(
    transitions: Floats, state: Floats, action: int, slip: Floats
) -> tuple[float, int]:
    offset = 3 * (4 * int(state[0]) + ((action + int(slip[0])) & 3))
    state[0] = transitions[np.uint64(offset)]
    return transitions[np.uint64(offset + 1)], int(transitions[np.uint64(offset + 2)])


class GridWorld(Plant):
    """A grid world. The state is the cell index, ``row * columns + column``.

    The actions are up, right, down and left. A move into a wall or off the map leaves the state
    unchanged.

    Parameters
    ----------
    rows : str or sequence of str, optional
        The map: ``S`` start, ``G`` goal, ``.`` floor, ``#`` wall, ``C`` cliff (resets to the start)
        and ``H`` hole (terminal). Spaces are ignored. With several starts, one is sampled, and a
        cliff resets to the first. The default is a 5x5 grid with four walls, whose optimal return
        is 3, in 8 steps.
    step_reward, goal_reward, fall_reward : float
        The reward for an ordinary move, a move onto a goal, and a move into a cliff or a hole.
        Each move receives exactly one of them.
    slip : float, default 0
        The probability of moving perpendicular to the action, split equally between both sides.
    max_steps : int, optional

    Attributes
    ----------
    rows : tuple of str
    shape : tuple of int

    Examples
    --------
    >>> GridWorld(["S.#", ".CG"], slip=0.2).shape
    (2, 3)
    """

    def __init__(
        self,
        rows: str | Sequence[str] = _DEFAULT_MAP,
        *,
        step_reward: float = -1.0,
        goal_reward: float = 10.0,
        fall_reward: float = -100.0,
        slip: float = 0.0,
        max_steps: int | None = None,
    ) -> None:
        self.rows = _parse_map(rows)
        self.shape = len(self.rows), len(self.rows[0])
        cells = np.array(list("".join(self.rows)))
        rewards = np.full(len(cells), require_number("step_reward", step_reward))
        rewards[cells == "G"] = require_number("goal_reward", goal_reward)
        rewards[np.isin(cells, ["C", "H"])] = require_number("fall_reward", fall_reward)
        slip = require_number("slip", slip, at_least=0, at_most=1)
        super().__init__(
            _step_grid_world,
            start=Outcomes(np.flatnonzero(cells == "S")),
            observed=[Axis("cell", 0, len(cells) - 1, whole=True)],
            actions=list(ACTION_OFFSETS),
            parameters=_build_transition_table(cells, self.shape, rewards),
            disturbance=Outcomes([-1, 0, 1], [slip / 2, 1 - slip, slip / 2]) if slip else None,
            max_steps=max_steps,
            terminates=bool(np.isin(cells, ["G", "H"]).any()),
        )

    @staticmethod
    def maze(rows: int, columns: int, *, seed: int = 0, slip: float = 0.0) -> GridWorld:
        """Generate a perfect maze of `rows` by `columns` rooms, by randomized depth-first search.

        Exactly one path joins any two rooms. The start is at the top left and the goal at the
        bottom right. Each room and each wall or passage between rooms occupies one cell.

        Examples
        --------
        >>> GridWorld.maze(3, 4, seed=0).shape
        (5, 7)
        """
        rows = require_integer("rows", rows, at_least=1)
        columns = require_integer("columns", columns, at_least=1)
        if not 2 <= rows * columns <= MAX_CELLS // 4:
            raise InputError(
                f"`rows` * `columns` must be in [2, {MAX_CELLS // 4:,}]; got {rows * columns:,}."
            )
        rng = np.random.default_rng(require_integer("seed", seed))
        cells = [["#"] * (2 * columns - 1) for _ in range(2 * rows - 1)]
        cells[0][0] = "S"
        stack = [(0, 0)]
        while stack:
            row, column = stack[-1]
            unvisited_directions = [
                (row_offset, column_offset)
                for row_offset, column_offset in ACTION_OFFSETS.values()
                if 0 <= row + 2 * row_offset < len(cells)
                and 0 <= column + 2 * column_offset < len(cells[0])
                and cells[row + 2 * row_offset][column + 2 * column_offset] == "#"
            ]
            if not unvisited_directions:
                stack.pop()
                continue
            row_offset, column_offset = unvisited_directions[
                int(rng.random() * len(unvisited_directions))
            ]
            cells[row + row_offset][column + column_offset] = cells[row + 2 * row_offset][
                column + 2 * column_offset
            ] = "."
            stack.append((row + 2 * row_offset, column + 2 * column_offset))
        cells[-1][-1] = "G"
        return GridWorld(["".join(row) for row in cells], slip=slip)

    def get_state_index(self, row: int, column: int) -> int:
        """Return the state index of the cell at `row` and `column`."""
        row = require_integer("row", row, at_most=self.shape[0] - 1)
        return row * self.shape[1] + require_integer("column", column, at_most=self.shape[1] - 1)


class CliffWalk(GridWorld):
    """Cliff walking. The defaults match Gymnasium's CliffWalking, with an optimal return of -13.

    Parameters
    ----------
    goal_reward : float, default -1
        The reward for the final move. With 10, the optimal return is -2.
    fall_ends_episode : bool, default False
        Whether a fall, whose reward is -100, terminates the episode or resets to the start.
    slip : float, default 0
    max_steps : int, optional

    References
    ----------
    Sutton and Barto (2018), Reinforcement Learning: An Introduction, 2nd ed., Example 6.6.

    Examples
    --------
    >>> CliffWalk().shape
    (4, 12)
    """

    def __init__(
        self,
        *,
        goal_reward: float = -1.0,
        fall_ends_episode: bool = False,
        slip: float = 0.0,
        max_steps: int | None = None,
    ) -> None:
        rows = [row.replace("C", "H") for row in _CLIFF_MAP] if fall_ends_episode else _CLIFF_MAP
        super().__init__(rows, goal_reward=goal_reward, slip=slip, max_steps=max_steps)


def _parse_map(text: str | Sequence[str]) -> tuple[str, ...]:
    lines = text.splitlines() if isinstance(text, str) else text
    rows = tuple(filter(None, ("".join(line.split()).translate(_ALIASES) for line in lines)))
    if (cell_count := sum(map(len, rows))) > MAX_CELLS:
        raise InputError(
            f"The map `rows` must have at most {MAX_CELLS:,} cells; got {cell_count:,}."
        )
    for row_number, row in enumerate(rows, 1):
        if unknown_symbols := set(row) - set(_SYMBOLS):
            legend = ", ".join(f"{symbol} {meaning}" for symbol, meaning in _SYMBOLS.items())
            raise InputError(
                f"Row {row_number} of the map `rows` has the unknown symbol "
                f"{min(unknown_symbols)!r}; expected one of: {legend}."
            )
        if len(row) != len(rows[0]):
            raise InputError(
                f"Row {row_number} of the map `rows` must have {len(rows[0])} cells, as row 1 "
                f"does; got {len(row)}."
            )
    if not any("S" in row for row in rows):
        raise InputError("The map `rows` has no start cell. Mark at least one with S.")
    return rows


def _build_transition_table(cells: np.ndarray, shape: tuple[int, int], rewards: Floats) -> Floats:
    """Tabulate the next cell, reward and termination of each cell and direction."""
    cell_indices = np.arange(len(cells))[:, np.newaxis]
    (row, column), (row_offset, column_offset) = (
        np.divmod(cell_indices, shape[1]),
        np.transpose(list(ACTION_OFFSETS.values())),
    )
    destinations = np.ravel_multi_index(
        (row + row_offset, column + column_offset), shape, mode="clip"
    )
    destinations = np.where((cells == "#")[destinations], cell_indices, destinations)
    next_states = np.where(cells == "C", np.argmax(cells == "S"), cell_indices[:, 0])
    transitions = np.column_stack([next_states, rewards, np.isin(cells, ["G", "H"])])[destinations]
    # No action is ever taken in these cells; terminating immediately makes their value zero.
    is_unoccupied = ~np.isin(cells, ["S", "."])
    transitions[is_unoccupied] = 0, 0, 1
    transitions[is_unoccupied, :, 0] = cell_indices[is_unoccupied]
    return transitions
