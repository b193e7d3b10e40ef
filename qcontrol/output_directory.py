"""Write a run's files to its output directory: atomically, without overwriting user files.

A hidden manifest holds the digest of each file that was written. A run's files are staged in a
hidden subdirectory, and moved into place through a journal.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
lazy import filelock

from plants.errors import InputError
from qcontrol import rename_journal
from qcontrol.parallel import map_in_threads
from qcontrol.reporting.text import format_list
from qcontrol.storage import (
    PathLike,
    encode_json,
    read_saved,
    require_distinct_paths,
    write_and_flush,
)

_LOCK_FILE = ".qcontrol-lock"
_MANIFEST_FILE = ".qcontrol-manifest"
_STAGING_DIRECTORY = ".qcontrol-staging"
_JOURNAL_FILE = f"{_STAGING_DIRECTORY}/journal.json"
_LOCK_TIMEOUT_SECONDS = 20
_WRITER_THREADS = 32  # concurrent fsync calls take about as long as one
_SIGNATURE_BYTES = 2**13
# The start of each kind of output. It identifies a file that is in no manifest: one that was
# copied, or written by version 0.1.0.
_SIGNATURES = (
    rb"(?s:<!DOCTYPE html>.*\.callout \{ border-left: 5px solid #0072b2; background: #eef6fb;)",
    rb'\{\s+"model": \{\s+"kind": (?s:.*)"uncertainty": ',
    rb".*,order,policy,note,on_hand,on_order,mean_demand,forecast,forecast_sd,",
    rb".*agent,seed,mean_return,final_return,greedy_return,settled,",
    rb".*,seed,budget,.*,coverage,clipped,",
    rb".*[Ww]ritten by qcontrol export\.",
    rb"\(\* Replays the rows of \w+_vectors\.csv",
    rb".*kp multiplier,ki multiplier,kd multiplier",
    rb'.*setting,value\s+form,"parallel, with the derivative',
    rb"mode,setpoint,measurement,manual_output,output,fault\s",
)


def check_output_directory(
    directory: PathLike, names: Iterable[str], *, force: bool = False
) -> None:
    """Raise `InputError` now if `write_outputs` could not write `names`. Nothing is created."""
    directory = Path(directory)
    with _report_write_errors(directory):
        existing = next(path for path in (directory, *directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
        _check_replaceable(directory, names, _read_manifest(directory), force)


@contextmanager
def lock_directory(directory: PathLike) -> Iterator[None]:
    """Create `directory` and hold its lock, which is reentrant, against other runs."""
    directory = Path(directory)
    with _report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory.resolve() / _LOCK_FILE, is_singleton=True)
        try:
            lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except filelock.Timeout:
            raise InputError(
                f"Another qcontrol run is writing to {directory}. Wait for it to finish, or choose "
                "another `out`."
            ) from None
    try:
        yield
    finally:
        lock.release()


def write_outputs(
    directory: PathLike,
    files: Mapping[str, str | bytes],
    *,
    inputs: Iterable[PathLike] = (),
    supersedes: Iterable[str] = (),
    force: bool = False,
) -> list[Path]:
    """Write all of `files` or none.

    Parameters
    ----------
    directory : path
        Created if it is missing.
    files : mapping
        The content of each file, by its POSIX path relative to `directory`. Text is written as
        UTF-8. The first file is removed first and installed last, so it may refer to the others.
    inputs : iterable of path
        Input files, which are never replaced.
    supersedes : iterable of str
        Glob patterns of further files that an earlier run may have left. Those that qcontrol
        wrote are removed.
    force : bool, default False
        Also replace a file that qcontrol did not write, or that was edited since.

    Returns
    -------
    list of Path
    """
    directory = Path(directory)
    targets = [directory / name for name in files]
    require_distinct_paths(targets, inputs)
    contents = {
        name: content.encode() if isinstance(content, str) else content
        for name, content in files.items()
    }
    with lock_directory(directory), _report_write_errors(directory):
        _finish_commit(directory)
        manifest = _read_manifest(directory)
        _check_replaceable(directory, contents, manifest, force)
        earlier_names = {
            path.relative_to(directory).as_posix()
            for pattern in supersedes
            for path in directory.glob(pattern)
        }
        stale_names = [
            name for name in earlier_names - set(contents) if _is_output(directory, name, manifest)
        ]
        for name in stale_names:
            manifest.pop(name, None)
        manifest |= {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        _commit_files(directory, contents | {_MANIFEST_FILE: encode_json(manifest)}, stale_names)
    return targets


def _commit_files(directory: Path, contents: Mapping[str, bytes], stale_names: list[str]) -> None:
    staging = directory / _STAGING_DIRECTORY
    # Every old file is moved out before a new one is moved in, so two runs never mix.
    renames = [
        (f"../{name}", f"old{index}")
        for index, name in enumerate([*contents, *stale_names])
        if os.path.lexists(directory / name)
    ]
    renames += reversed([(f"new{index}", f"../{name}") for index, name in enumerate(contents)])
    try:
        for parent in {staging, *((directory / name).parent for name in contents)}:
            parent.mkdir(parents=True, exist_ok=True)
        staged = [(staging / f"new{index}", data) for index, data in enumerate(contents.values())]
        staged.append((staging / "journal.tmp", encode_json(renames)))
        map_in_threads(lambda job: write_and_flush(*job), staged, workers=_WRITER_THREADS)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    (staging / "journal.tmp").rename(directory / _JOURNAL_FILE)
    _finish_commit(directory)


def _finish_commit(directory: Path) -> None:
    """Apply the journal if there is one, as after a power loss, and delete the staged files."""
    journal, error = directory / _JOURNAL_FILE, ""
    if journal.exists():
        # A process in its own session completes the renames even if this one is killed.
        command = [sys.executable, "-I", "-S", rename_journal.__file__, str(journal)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
            error = process.communicate()[1].decode(errors="replace").strip()
    if not journal.exists():
        shutil.rmtree(directory / _STAGING_DIRECTORY, ignore_errors=True)
    if error or journal.exists():
        raise OSError(None, error or "the write was interrupted")


def _check_replaceable(
    directory: Path, names: Iterable[str], manifest: Mapping[str, str], force: bool
) -> None:
    existing_names = [name for name in names if (directory / name).exists()]
    for name in existing_names:
        if (directory / name).is_dir():
            raise InputError(f"Cannot write {directory / name}, which is a directory.")
    if force:
        return
    if conflicts := [name for name in existing_names if not _is_output(directory, name, manifest)]:
        raise InputError(
            f"{directory} holds files that qcontrol did not write, or that were edited since: "
            f"{format_list(conflicts)}. Move them, choose another directory, or pass `force=True` "
            "to replace them."
        )


def _is_output(directory: Path, name: str, manifest: Mapping[str, str]) -> bool:
    """Return whether the file's digest, signature or checksum shows that qcontrol wrote it."""
    if not (directory / name).is_file():
        return False
    with (directory / name).open("rb") as stream:
        if name in manifest:
            if hashlib.file_digest(stream, "sha256").hexdigest() == manifest[name]:
                return True
        else:
            start = stream.read(_SIGNATURE_BYTES)
            if any(re.match(signature, start) for signature in _SIGNATURES):
                return True
    with suppress(InputError):  # a saved file has its own checksum
        return name.endswith(".json") and bool(read_saved(directory / name))
    return False


def _read_manifest(directory: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, msgspec.MsgspecError):
        return msgspec.json.decode((directory / _MANIFEST_FILE).read_bytes(), type=dict[str, str])
    return {}


@contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error.strerror}. Check its permissions and free space, "
            "or choose another directory."
        ) from error
