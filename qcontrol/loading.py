"""Open any file that qcontrol saved."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from plants.errors import InputError
from qcontrol.storage import PathLike, SavedFile, read_saved
lazy from qcontrol.inventory.policies.table_policy import RestockPolicy
lazy from qcontrol.learning.results.result import TrainingResult
lazy from qcontrol.pid.controller import Controller
lazy from qcontrol.studies.loading import restore_study

# Each lambda defers its import, so that opening one kind does not load the code of the others.
_LOADERS: dict[str, Callable[[SavedFile], Any]] = {
    "controller": lambda saved: Controller.from_saved(saved),
    "restock-policy": lambda saved: RestockPolicy.from_saved(saved),
    "study": lambda saved: restore_study(saved),
    "training": lambda saved: TrainingResult.from_saved(saved),
}


def load(path: PathLike) -> Any:
    """Open a saved controller, restocking policy, training result or study.

    Parameters
    ----------
    path : path
        A JSON file written by a command or by a ``save`` method, or a study's directory.

    Returns
    -------
    Controller, RestockPolicy, TrainingResult, GranularityResult or AblationResult

    Raises
    ------
    InputError
        If the file is missing, truncated, edited or from a newer version.

    Examples
    --------
    >>> import tempfile
    >>> from qcontrol.pid import Gains
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Controller(Gains(2.0, 0.1), dt=0.5).save(f"{directory}/controller.json")
    ...     load(path).gains.kp
    2.0
    """
    file = Path(path, "study.json") if Path(path).is_dir() else Path(path)
    if file != Path(path) and not file.exists():
        raise InputError(f"{path} is a directory with no study in it. Name a saved JSON file.")
    saved = read_saved(file)
    if saved.kind not in _LOADERS:
        raise InputError(
            f"The saved kind must be one of {', '.join(_LOADERS)}; {path} has {saved.kind!r}."
        )
    return _LOADERS[saved.kind](saved)
