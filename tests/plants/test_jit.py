"""Tests of the JIT cache, on a temporary package whose files can be edited and corrupted."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import plants

CALLEE = "from plants.jit import kernel\n@kernel\ndef inner(x):\n    return x + {}\n"
CALLER = """
from plants.callee import inner
from plants.jit import kernel
from plants.constants import SCALE

def make(function):
    @kernel
    def outer(x):
        return SCALE * function(x)
    return outer

outer = make(inner)
"""
LAZY_CALLER = """
import plants
from plants.jit import kernel
lazy from plants.callee import inner
lazy from plants.constants import SCALE

@kernel
def outer(x):
    return SCALE * inner(x) + plants.OFFSET
"""
SCRIPT = "from plants.caller import outer; print(outer(1), len(outer.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    package_directory = tmp_path / "plants"
    package_directory.mkdir()
    shutil.copy(Path(plants.__file__).with_name("jit.py"), package_directory)
    files = {"__init__": "", "callee": CALLEE.format(1), "caller": CALLER, "constants": "SCALE = 2"}
    for name, text in files.items():
        (package_directory / f"{name}.py").write_text(text)
    return package_directory


def run_kernel(package, script=SCRIPT, **variables):
    """Return the result and the cache hit count of the kernel in a new process."""
    cache = {"NUMBA_CACHE_DIR": str(package.parent / "cache")}
    process = subprocess.run(
        [sys.executable, "-B", "-c", script],
        cwd=package.parent,
        env=os.environ | cache | variables,
        capture_output=True,
        check=True,
    )
    return tuple(map(int, process.stdout.split()))


def test_kernel_cache_recompiles_only_after_edit_or_corruption(package):
    assert run_kernel(package) == (4, 0)
    assert run_kernel(package) == (4, 1)
    (package / "callee.py").write_text(CALLEE.format(2))
    assert run_kernel(package) == (6, 0)
    (package / "constants.py").write_text("SCALE = 3")
    assert run_kernel(package) == (9, 0)
    for file in (package.parent / "cache").rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:40])
    assert run_kernel(package) == (9, 0)
    assert run_kernel(package) == (9, 1)


def test_kernel_runs_without_writable_cache_directory(package):
    blocking_file = package / "__pycache__"
    blocking_file.write_text("a regular file at the path of every cache directory")
    cache_variables = dict.fromkeys(
        ["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocking_file)
    )
    assert run_kernel(package, **cache_variables) == (4, 0)


def test_kernel_cache_key_is_stable_and_complete_with_lazy_imports(package):
    (package / "caller.py").write_text(LAZY_CALLER)
    (package / "__init__.py").write_text("lazy from plants.offset import OFFSET")
    (package / "offset.py").write_text("OFFSET = 0")
    assert run_kernel(package) == (4, 0)
    assert run_kernel(package) == (4, 1)
    resolve_imports = "from plants import OFFSET; from plants.caller import SCALE, inner; "
    assert run_kernel(package, resolve_imports + SCRIPT) == (4, 1)
    (package / "callee.py").write_text(CALLEE.format(2))
    assert run_kernel(package) == (6, 0)
    (package / "constants.py").write_text("SCALE = 3")
    assert run_kernel(package) == (9, 0)
    (package / "offset.py").write_text("OFFSET = 1")
    assert run_kernel(package) == (10, 0)
