"""A study's directory: the requested settings, each run as it finishes, and the final result."""

import importlib.metadata
import os
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from plants.errors import InputError
from qcontrol.output_directory import lock_directory, write_outputs
from qcontrol.parallel import run_jobs
from qcontrol.reporting.progress import open_progress_bar
from qcontrol.reporting.text import format_count
from qcontrol.storage import PathLike, convert_to_builtins, encode_saved, read_saved
from qcontrol.studies.fingerprint import describe_value
from qcontrol.studies.options import StudyOptions

MANIFEST_FILE, RUNS_FILE = "study.json", "runs.jsonl"
_KIND = "study"
_SYNC_INTERVAL_SECONDS = 1.0


class StudyManifest(msgspec.Struct, frozen=True):
    """The schema of study.json.

    Attributes
    ----------
    requested_settings : dict
        The kind of study and the settings that the user passed. Defaults are omitted, so that a
        release with other defaults still recognizes the directory.
    version : str
        The version of qcontrol that started the study.
    result : dict or None
        All data for the report, once every run has finished.
    """

    requested_settings: dict[str, str] = msgspec.field(name="asked")
    version: str = msgspec.field(name="release")
    result: dict[str, Any] | None = None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read a manifest."""
        saved = read_saved(path)
        if saved.kind != _KIND:
            raise InputError(
                f"{path} must hold a study; got {saved.kind!r}. Choose another output directory."
            )
        return saved.parse_content(cls)

    def to_bytes(self) -> bytes:
        """Encode the manifest as a saved file."""
        return encode_saved(_KIND, convert_to_builtins(self))


def get_version() -> str:
    """Return the installed version of qcontrol."""
    return importlib.metadata.version("qcontrol")


def describe_settings(**settings: object) -> dict[str, str]:
    """Return the settings that are not None, as a manifest records them. Names are saved keys."""
    return {key: describe_value(value) for key, value in settings.items() if value is not None}


class StudyDirectory:
    """The directory in which a study is recorded.

    Parameters
    ----------
    path : path or None
        With None, nothing is recorded.
    requested_settings : dict
    overwrite_result : bool, default False
        Accept a directory that holds only the result of another study. One that holds another
        study's runs always raises `InputError`.

    Attributes
    ----------
    manifest : StudyManifest or None
        The existing manifest, if it has the same settings.
    """

    def __init__(
        self,
        path: PathLike | None,
        requested_settings: dict[str, str],
        *,
        overwrite_result: bool = False,
    ) -> None:
        self._path = None if path is None else Path(path)
        self._requested_settings = requested_settings
        self._last_sync_time = 0.0
        self._overwrite_result = overwrite_result
        self.manifest: StudyManifest | None = None
        self._read_directory()

    def _read_directory(self) -> None:
        if self._path is None:
            return
        runs_path = self._path / RUNS_FILE
        self._run_lines = runs_path.read_bytes().splitlines() if runs_path.is_file() else []
        if not (self._run_lines or (self._path / MANIFEST_FILE).exists()):
            return
        manifest = StudyManifest.from_file(self._path / MANIFEST_FILE)
        if manifest.requested_settings == self._requested_settings:
            self.manifest = manifest
        elif self._run_lines or (manifest.result and not self._overwrite_result):
            difference = _describe_difference(manifest.requested_settings, self._requested_settings)
            raise InputError(
                f"{self._path} holds a study with different settings: {difference}. "
                "Choose another `out`, or delete that directory."
            )

    def complete_runs[Job, Run](
        self,
        run_job: Callable[[Job], Run],
        jobs: Mapping[str, Job],
        schema: type[Run],
        options: StudyOptions,
        *,
        use_threads: bool,
    ) -> tuple[list[Run], int, list[str]]:
        """Run the jobs that have no saved run.

        Parameters
        ----------
        run_job : callable
        jobs : mapping
            By a key that changes with everything that the run depends on, including defaults.
        schema : type
            The type that `run_job` returns.
        options : StudyOptions
        use_threads : bool

        Returns
        -------
        tuple
            The run of every job, the number of reused runs, and notes about the saved runs.
        """
        with lock_directory(self._path) if self._path else nullcontext():
            self._read_directory()  # another run may have written to it before the lock
            saved_runs = self._decode_runs(schema)
            runs = {key: saved_runs[key] for key in jobs if key in saved_runs}
            reused_count, notes = len(runs), []
            if reused_count and self.manifest and self.manifest.version != get_version():
                version = self.manifest.version
                notes.append(f"Some runs are from qcontrol {version}, which started this study.")
            if reused_count < len(saved_runs):
                excluded = format_count(len(saved_runs) - reused_count, "earlier run")
                notes.append(f"Excluded {excluded} with different defaults.")
            if not reused_count:
                self.write_manifest(StudyManifest(self._requested_settings, get_version()))
            pending_keys = [key for key in jobs if key not in runs]
            with open_progress_bar("Running the study", show=options.progress) as update_progress:
                for index, run in run_jobs(
                    run_job,
                    [jobs[key] for key in pending_keys],
                    workers=options.workers,
                    scheduler=options.scheduler,
                    threads=use_threads,
                ):
                    self._append_line(msgspec.json.encode([pending_keys[index], run]))
                    runs[pending_keys[index]] = run
                    update_progress(len(runs) / len(jobs))
            return [runs[key] for key in jobs], reused_count, notes

    def write_manifest(self, manifest: StudyManifest) -> None:
        """Replace study.json."""
        if self._path is not None:
            write_outputs(self._path, {MANIFEST_FILE: manifest.to_bytes()})

    def _decode_runs[Run](self, schema: type[Run]) -> dict[str, Run]:
        decoder = msgspec.json.Decoder(tuple[str, schema])  # type: ignore[valid-type]
        runs: dict[str, Run] = {}
        for line in self._run_lines if self.manifest else ():
            with suppress(msgspec.MsgspecError):  # the job of a truncated line runs again
                key, runs[key] = decoder.decode(line)
        return runs

    def _append_line(self, line: bytes) -> None:
        if self._path is None:
            return
        try:
            with (self._path / RUNS_FILE).open("a+b") as stream:
                stream.seek(max(stream.tell() - 1, 0))
                is_terminated = stream.read(1) in (b"", b"\n")
                stream.write((b"" if is_terminated else b"\n") + line + b"\n")
                # Bounds the work that a power failure can lose.
                if time.monotonic() > self._last_sync_time + _SYNC_INTERVAL_SECONDS:
                    stream.flush()
                    os.fsync(stream.fileno())
                    self._last_sync_time = time.monotonic()
        except OSError as error:
            raise InputError(
                f"Cannot write to {self._path}: {error.strerror}. Free some space and run it again."
            ) from error


def _describe_difference(saved: Mapping[str, str], requested: Mapping[str, str]) -> str:
    key = next(key for key in {**requested, **saved} if saved.get(key) != requested.get(key))
    if key == "definition":
        return "the plant's code or constants have changed"
    label = "the kind of study" if key == "study" else f"`{key}`"
    default = "the default"
    return f"{label} was {saved.get(key, default)}, and is now {requested.get(key, default)}"
