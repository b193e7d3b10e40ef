"""Serialization, the saved-file format and atomic writes.

A saved file is JSON with a kind, a format version, a checksum and its content.
"""

import hashlib
import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from plants.errors import InputError

type PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1
MAX_SAVED_BYTES = 2**30
_MAX_INDENTED_BYTES = 2**20  # larger files are not read by people


@dataclass(frozen=True)
class SavedFile:
    """A saved file whose version and checksum are verified."""

    kind: str
    format_version: int
    checksum: str
    content: Any

    def parse_content[Schema](self, schema: type[Schema]) -> Schema:
        """Convert the content to `schema`, validating the type of every field."""
        try:
            return msgspec.convert(self.content, schema)
        except msgspec.ValidationError as error:
            raise InputError(f"The saved {self.kind} is not valid: {error}.") from None


def convert_to_builtins(value: object) -> Any:
    """Convert dataclasses, structs and NumPy values to dicts, lists and Python scalars."""
    return msgspec.to_builtins(value, enc_hook=_encode_numpy)


def encode_json(value: object, *, indent: bool = False) -> bytes:
    """Encode `value` as JSON with a final newline. NaN and infinity become null."""
    encoded = msgspec.json.encode(value, enc_hook=_encode_numpy)
    if indent and len(encoded) < _MAX_INDENTED_BYTES:
        encoded = msgspec.json.format(encoded)
    return encoded + b"\n"


def encode_saved(kind: str, content: object) -> bytes:
    """Encode the saved file that holds `content`, an instance of the schema of `kind`."""
    checksum = _compute_checksum(kind, content)
    return encode_json(SavedFile(kind, FORMAT_VERSION, checksum, content), indent=True)


def read_saved(path: PathLike) -> SavedFile:
    """Read a saved file, rejecting one that is truncated, edited or of a newer format version."""
    try:
        if (size := Path(path).stat().st_size) > MAX_SAVED_BYTES:
            raise InputError(f"A saved file must be at most 1 GiB; {path} has {size:,} bytes.")
        document = msgspec.json.decode(Path(path).read_text(encoding="utf-8-sig"))
        version = document.get("format_version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this qcontrol reads up to "
                f"{FORMAT_VERSION}. Upgrade qcontrol."
            )
        saved = msgspec.convert(document, SavedFile)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is truncated or was not saved by qcontrol ({error}). Save it again."
        ) from None
    if saved.format_version < 1 or saved.checksum != _compute_checksum(saved.kind, saved.content):
        raise InputError(
            f"{path} fails its checksum: it was edited or damaged after it was saved. Restore it, "
            "or make the change in Python and save it again."
        )
    return saved


def write_file(path: PathLike, content: str | bytes) -> Path:
    """Write one file atomically, creating its directory. Text is written as UTF-8."""
    path = Path(path)
    temporary_path = path.parent / f".{secrets.token_hex(8)}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_and_flush(temporary_path, content.encode() if isinstance(content, str) else content)
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    return path


def require_distinct_paths(targets: Sequence[Path], inputs: Iterable[PathLike]) -> None:
    """Raise `InputError` if one of `targets` is the same file as one of `inputs`."""
    for source in filter(Path.exists, map(Path, inputs)):
        if any(target.exists() and target.samefile(source) for target in targets):
            raise InputError(f"The output would overwrite the input {source}. Save it elsewhere.")


def write_and_flush(path: Path, content: bytes) -> None:
    """Create a file, and return once its content is on disk."""
    with path.open("xb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _encode_numpy(value: Any) -> Any:
    return value.tolist()


def _compute_checksum(kind: str, content: Any) -> str:
    # Computed over the parsed values, so changed line endings or indentation still verify.
    return hashlib.sha256(msgspec.json.encode([kind, content], order="sorted")).hexdigest()
