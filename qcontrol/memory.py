"""Memory checks that reject oversized work before it is allocated."""

from contextlib import suppress
from pathlib import Path

lazy import psutil

from plants.errors import InputError

_UNCHECKED_BYTES = 2**26


def require_memory(byte_count: int, description: str, remedy: str) -> None:
    """Raise `InputError` unless `byte_count` bytes of memory are available."""
    if byte_count > _UNCHECKED_BYTES and byte_count > (available_bytes := _get_available_bytes()):
        raise InputError(
            f"{description} needs {byte_count / 1e9:,.1f} GB, but "
            f"{available_bytes / 1e9:,.1f} GB is free. {remedy}"
        )


def require_table_memory(
    state_count: int, action_count: int, bytes_per_pair: int, other_bytes: int = 0
) -> None:
    """Raise `InputError` unless a Q table of this size fits in memory."""
    require_memory(
        state_count * action_count * bytes_per_pair + other_bytes,
        f"A table of {state_count:,} states and {action_count:,} actions",
        "Use fewer buckets, axes or actions.",
    )


def _get_available_bytes() -> int:
    available_bytes = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's cgroup limit, where there is one
        available_bytes = min(available_bytes, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    with suppress(AttributeError):  # the limit of `ulimit -v`, where the platform has one
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            available_bytes = min(available_bytes, limit - process.memory_info().vms)
    return available_bytes
