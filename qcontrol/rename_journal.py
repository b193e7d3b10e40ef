"""Apply a journal of renames: all of them or, after an error, none.

This file is also run as a script, so it imports only the standard library.
"""

import json
import sys
from pathlib import Path


def apply_renames(journal: Path) -> None:
    """Apply each (source, destination) pair that is still outstanding, then delete `journal`.

    Paths are relative to the journal's directory. A destination is never overwritten, so an
    interrupted journal can be applied again.
    """
    renames = [
        (journal.parent / source, journal.parent / destination)
        for source, destination in json.loads(journal.read_bytes())
    ]
    try:
        _rename_outstanding(renames)
    except OSError:
        _rename_outstanding([(destination, source) for source, destination in reversed(renames)])
        journal.unlink()
        raise
    journal.unlink()


def _rename_outstanding(renames: list[tuple[Path, Path]]) -> None:
    for source, destination in renames:
        if source.exists(follow_symlinks=False) and not destination.exists(follow_symlinks=False):
            source.rename(destination)


if __name__ == "__main__":
    try:
        apply_renames(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"{error.strerror} ({Path(error.filename).name})")
