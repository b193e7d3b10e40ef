"""Assign roles to the columns of a table, by one rule for every reader.

A column takes a role if an option names it, if it has the role's conventional name, or if the
table's structure leaves no other candidate. Anything else is an `InputError` that lists the
candidates with sample values and the option to pass.
"""

import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from plants.errors import InputError
from qcontrol.readers.options import ColumnKey
from qcontrol.readers.tables.column import Column
from qcontrol.readers.tables.table import Table
from qcontrol.readers.tables.units import normalize_name, split_unit

type ColumnKeys = ColumnKey | Sequence[ColumnKey] | None

# A role that is also an option has that option's name. The manual prints these lists.
_SALES_NAMES: dict[str, tuple[str, ...]] = {
    "date": ("date", "day", "week", "month", "period", "timestamp", "datetime", "ds", "t"),
    "item": ("item", "sku", "product", "article", "material", "part", "stock_code", "unique_id"),
    "location": ("store", "shop", "branch", "location", "warehouse", "outlet", "site", "depot"),
    "quantity": ("quantity", "qty", "units", "sales", "sold", "demand"),
    "in_stock": ("in_stock",),
    "out_of_stock": ("out_of_stock", "stockout", "oos"),
    "on_hand": ("on_hand",),
    "closed": ("closed",),
    "unit": ("uom", "unit", "unit_of_measure"),
}
CONVENTIONAL_NAMES: dict[str, tuple[str, ...]] = {
    **_SALES_NAMES,
    # Process logs
    "time": ("time", "t", "timestamp", "datetime", "date", "elapsed", "epoch", "zeit"),
    "input": ("u", "op", "mv", "co", "heater", "valve", "pwm", "duty"),
    "output": ("y", "pv"),
    "setpoint": ("setpoint", "sp", "sv", "reference", "ref", "r", "target"),
    "quality": ("quality", "validity", "status"),
    "sample_period": ("Ts", "dt", "sample_time", "sample_period"),
    "row_number": ("index", "sample", "row", "n", "k", "i", "id", "unnamed_0"),
    "tag": ("tag",),
    "value": ("value",),
    # Logs of transitions
    "observation": ("state", "observation", "obs", "s"),
    "action": ("action", "a"),
    "reward": ("reward", "r"),
    "cost": ("cost", "loss", "penalty"),
    "terminated": ("terminated", "termination", "terminal"),
    "done": ("done", "episode_done", "game_over"),
    "not_done": ("not_done",),
    "truncated": ("truncated", "trunc", "timeout", "time_limit", "TimeLimit.truncated"),
    "episode": ("episode", "ep", "trajectory", "traj"),
    "environment": ("env",),
    "run": ("run", "seed", "worker"),
    "step": ("step", "t", "frame", "time", "timestamp", "date"),
}
# The affixes that leave a name's meaning unchanged: is_closed, Item No., Units Sold, actions.
_IDENTIFIER_SUFFIX = "id|no|nr|nbr|num|number|code|name"
_DEFAULT_FORM = f"(is)?({{}})s?({_IDENTIFIER_SUFFIX}|flag|idx|index)?"
_NAME_FORMS = {
    **dict.fromkeys(("date", "item", "location"), f"({{}})({_IDENTIFIER_SUFFIX})?"),
    **dict.fromkeys(("quantity", "on_hand", "unit"), "(qty|quantity)?({})(sold|qty|quantity)?"),
    # On an abbreviation, an affix makes another word: Ist, cos, uid.
    **dict.fromkeys(("input", "output", "setpoint"), "({})"),
    "time": "({})s?",
}
_NAME_PATTERNS = {
    role: re.compile(
        _NAME_FORMS.get(role, _DEFAULT_FORM).format("|".join(map(normalize_name, names)))
    )
    for role, names in CONVENTIONAL_NAMES.items()
}
_MAX_LISTED_COLUMNS = 12
_SAMPLE_COUNT = 3


def is_conventional_name(name: str, role: str) -> bool:
    """Return whether `name` is conventional for `role`, apart from case, punctuation and unit.

    In a log, a qualified name such as TIC101.PV is matched by its last component too.

    >>> is_conventional_name("Item No.", "item"), is_conventional_name("TIC101.PV (degC)", "output")
    (True, True)
    >>> is_conventional_name("Item Price", "item")
    False
    """
    stem = split_unit(name)[0]
    spellings = [name, stem]
    if role not in _SALES_NAMES:  # Price/Item is no item column
        spellings.append(re.split(r"[./:]", stem)[-1])
    return any(_NAME_PATTERNS[role].fullmatch(normalize_name(spelling)) for spelling in spellings)


def select_columns(table: Table, keys: ColumnKeys, option: str) -> list[Column]:
    """Return the columns that `keys` give by name, position or pattern, such as ``"QTY_*"``."""
    selected = []
    for key in [keys] if isinstance(keys, str | int) else () if keys is None else keys:
        matches = []
        if isinstance(key, str) and set(key) & set("*?") and key not in table.names:
            pattern = key.casefold().replace("[", "[[]")  # brackets enclose a unit
            matches = [
                column
                for column in table.columns
                if fnmatch.fnmatchcase(column.name.casefold(), pattern)
            ]
        selected += matches or [table.get_column(key, f"`{option}`")]
    return list(dict.fromkeys(selected))


def format_option(option: str, columns: Column | Sequence[Column]) -> str:
    """Format a keyword argument that names `columns`, for the user to paste."""
    names = columns.name if isinstance(columns, Column) else [column.name for column in columns]
    if isinstance(names, list) and len(names) == 1:
        names = names[0]
    return format_keyword(option, names)


def format_keyword(option: str, value: object) -> str:
    """Format a keyword argument in backticks, with text in double quotes.

    >>> print(format_keyword("item", ["Store", "SKU"]))
    `item=["Store", "SKU"]`
    """
    literal = json.dumps(value, ensure_ascii=False).replace("`", "\\x60")
    return f"`{option}={literal}`"


def describe_columns(columns: Sequence[Column]) -> str:
    """List columns with sample values, on one indented line each."""
    lines = []
    for column in columns[:_MAX_LISTED_COLUMNS]:
        labels = column.factorize()[1]
        samples = [repr(label[:30])[1:-1] for label in labels[: _SAMPLE_COUNT + 1] if label]
        suffix = f", ... ({len(labels):,} distinct)" if len(labels) > _SAMPLE_COUNT else ""
        lines.append(f"  {column.name[:40]!r}: {', '.join(samples[:_SAMPLE_COUNT])}{suffix}")
    if len(columns) > _MAX_LISTED_COLUMNS:
        lines.append(f"  and {len(columns) - _MAX_LISTED_COLUMNS:,} more")
    return "\n".join(lines)


def build_ambiguity_error(problem: str, candidates: Sequence[Column], remedy: str) -> InputError:
    """Return the error for an ambiguous table: the problem, the candidates, then the remedy."""
    return InputError("\n".join(filter(None, (problem, describe_columns(candidates), remedy))))


class RoleResolver:
    """Assigns each column of `table` to at most one role.

    Parameters
    ----------
    table : Table
    named : mapping
        The value of each role's option: None, or columns by name, position or pattern.
    ignore : str, int or a sequence of them, optional
        Columns that take no role. They are removed from the matches of a pattern too.

    Attributes
    ----------
    named : dict
        The columns that each option names.
    """

    def __init__(
        self, table: Table, named: Mapping[str, ColumnKeys], ignore: ColumnKeys = None
    ) -> None:
        self.table = table
        self.named: dict[str, list[Column]] = {}
        self._roles = dict.fromkeys(select_columns(table, ignore, "ignore"), "ignore")
        for role, keys in named.items():
            selected = select_columns(table, keys, role)
            self.named[role] = [
                column for column in selected if self._roles.get(column) != "ignore"
            ]
            if selected and not self.named[role]:
                raise InputError(f"`ignore` excludes every column of `{role}`; got {keys!r}.")
            for column in self.named[role]:
                if column in self._roles:
                    raise InputError(
                        f"`{self._roles[column]}` and `{role}` must name different columns; "
                        f"both name {column.name!r} of {table.name}."
                    )
            self.assign_role(role, self.named[role])

    @property
    def free_columns(self) -> list[Column]:
        """The columns that have no role and are not ignored, in the table's order."""
        return [column for column in self.table.columns if column not in self._roles]

    def assign_role(self, role: str, columns: Iterable[Column]) -> None:
        """Record that `columns` have `role`, so that they are no longer free."""
        self._roles.update(dict.fromkeys(columns, role))

    def list_conventional(self, role: str) -> list[Column]:
        """Return the free columns that have a conventional name of `role`."""
        if role not in CONVENTIONAL_NAMES:
            return []
        return [column for column in self.free_columns if is_conventional_name(column.name, role)]

    def find_column(
        self,
        role: str,
        candidates: Sequence[Column] = (),
        *,
        is_eligible: Callable[[Column], bool] = lambda column: True,
    ) -> Column | None:
        """Assign and return the column of an optional role, or None if nothing qualifies.

        Parameters
        ----------
        role : str
        candidates : sequence of Column
            The columns that the table's structure permits. They are considered if no option
            and no conventional name gives the role.
        is_eligible : callable, optional
            A structural test that a conventionally named column must pass too.

        Raises
        ------
        InputError
            If several columns qualify equally.
        """
        if named := self.named.get(role):
            if len(named) > 1:
                raise self.build_error(role, named, f"`{role}` must name one column.")
            return named[0]
        matches = list(filter(is_eligible, self.list_conventional(role)))
        matches = matches or [column for column in candidates if column not in self._roles]
        if len(matches) > 1:
            raise self.build_error(role, matches)
        self.assign_role(role, matches)
        return matches[0] if matches else None

    def require_column(self, role: str) -> Column:
        """Return `find_column`, and raise `InputError` in place of None."""
        if column := self.find_column(role):
            return column
        problem = f"{self.table.name} has no {role} column. Its columns are:"
        remedy = f"Pass `{role}=COLUMN`." * (role in self.named)
        raise build_ambiguity_error(problem, self.table.columns, remedy)

    def format_choice(self, option: str, column: Column) -> str:
        """Format a keyword argument that names `column`, by position if its name is repeated."""
        is_unique = self.table.names.count(column.name) < 2
        return format_keyword(option, column.name if is_unique else column.position)

    def build_error(self, role: str, candidates: Sequence[Column], problem: str = "") -> InputError:
        """Return the error that asks the user to choose among `candidates` for `role`.

        It suggests the role's option if there is one, and `ignore` otherwise.
        """
        problem = problem or f"The {role} column of {self.table.name} is ambiguous."
        option = role if role in self.named else "ignore"
        choices = [
            self.format_choice(option, column) for column in candidates[:_MAX_LISTED_COLUMNS]
        ]
        remedy = f"Pass {' or '.join(choices)}."
        return build_ambiguity_error(f"{problem} The candidates are:", candidates, remedy)
