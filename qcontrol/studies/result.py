"""The base class of study results: common fields, serialization and output files."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
lazy import pandas as pd

from plants.errors import InputError
from qcontrol.output_directory import lock_directory, write_outputs
from qcontrol.storage import PathLike, convert_to_builtins
from qcontrol.studies.directory import MANIFEST_FILE, StudyDirectory, StudyManifest, get_version

_SINGLE_SEED_NOTE = "With one seed, the intervals and comparisons exclude the training variance."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StudyResult(ABC):
    """A finished study. A field is saved under the ``key`` in its metadata.

    Attributes
    ----------
    plant_name : str
    seeds : list of int
    seconds : float
        The elapsed time.
    caveats : list of str
        Limitations of the results.
    requested_settings, version
        As in `StudyManifest`.
    reused_run_count : int
        The number of runs that were read from the directory.
    """

    plant_name: str = field(metadata={"key": "name"})
    seeds: list[int] = field(metadata={"key": "seeds"})
    seconds: float = field(metadata={"key": "seconds"})
    caveats: list[str] = field(metadata={"key": "remarks"})
    requested_settings: dict[str, str]
    version: str = field(default_factory=get_version)
    reused_run_count: int = 0

    @abstractmethod
    def summary(self) -> str:
        """Return a few lines for a terminal."""

    @abstractmethod
    def to_dict(self) -> dict[str, object]:
        """Return the metrics as plain data."""

    @abstractmethod
    def build_all_rows(self) -> list[dict[str, Any]]:
        """Return the rows of `to_pandas`."""

    @abstractmethod
    def _list_run_seconds(self) -> list[float]: ...

    @abstractmethod
    def _build_files(self) -> dict[str, str | bytes]: ...

    @property
    def notes(self) -> list[str]:
        """What was assumed, excluded or reused."""
        run_count = len(self._list_run_seconds())
        note = f"Resumed: {self.reused_run_count} of {run_count} runs were already complete."
        return [note] * bool(self.reused_run_count) + self.report_notes

    @property
    def report_notes(self) -> list[str]:
        """The notes that do not depend on how the study was resumed."""
        return [_SINGLE_SEED_NOTE] * (len(self.seeds) == 1) + self.caveats

    def to_pandas(self) -> pd.DataFrame:
        """Return one row for each run and, in a granularity study, each budget."""
        return pd.DataFrame(self.build_all_rows())

    def save(self, directory: PathLike, *, force: bool = False) -> list[Path]:
        """Write results.csv (one row per run), report.html, and study.json for `qcontrol.load`."""
        files = self._build_files() | {MANIFEST_FILE: self.to_manifest().to_bytes()}
        with lock_directory(directory):
            StudyDirectory(directory, self.requested_settings, overwrite_result=True)  # validates
            return write_outputs(directory, files, force=force)

    def to_manifest(self) -> StudyManifest:
        """Return the study in its saved form."""
        result = {key: getattr(self, name) for key, name in self._get_fields_by_key().items()}
        return StudyManifest(self.requested_settings, self.version, convert_to_builtins(result))

    @classmethod
    def from_manifest(cls, manifest: StudyManifest) -> Self:
        """Return a saved study, with all of its runs counted as reused."""
        result = manifest.result or {}
        fields = {
            name: result[key] for key, name in cls._get_fields_by_key().items() if key in result
        }
        fields |= {"requested_settings": manifest.requested_settings, "version": manifest.version}
        try:
            study = msgspec.convert(fields, cls, dec_hook=lambda _, values: np.array(values, float))
        except msgspec.ValidationError as error:
            raise InputError(f"The saved study is not valid: {error}.") from None
        return dataclasses.replace(study, reused_run_count=len(study._list_run_seconds()))

    @classmethod
    def _get_fields_by_key(cls) -> dict[str, str]:
        fields = dataclasses.fields(cls)
        return {field.metadata["key"]: field.name for field in fields if "key" in field.metadata}

    def _build_common_dict(self) -> dict[str, object]:
        return {
            "plant": self.plant_name,
            "seconds": self.seconds,
            "run_seconds": sum(self._list_run_seconds()),
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        return self.summary()


def compute_censored_median(times: Sequence[float | None]) -> float | None:
    """Return the lower median of `times`, in which None means never. It may itself be None."""
    observed_times = sorted(time for time in times if time is not None)
    middle = (len(times) - 1) // 2
    return observed_times[middle] if middle < len(observed_times) else None
