import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qcontrol
from qcontrol import InputError, output_directory
from qcontrol.output_directory import check_output_directory, lock_directory, write_outputs
from qcontrol.parallel import map_in_threads, run_in_background
from qcontrol.rename_journal import apply_renames

CONTROLLER = Path(__file__).parent / "fixtures" / "controller.json"
WRITER = """
import itertools, sys
from qcontrol.output_directory import write_outputs
for run in itertools.count():
    files = {"orders.csv": str(run)} | {f"policies/{run}-{n}.json": str(run) for n in range(300)}
    write_outputs(sys.argv[1], files, supersedes=["policies/*.json"])
"""


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in directory.rglob("*")
        if path.is_file() and ".qcontrol-" not in str(path)
    }


def test_write_outputs_replaces_own_files_and_removes_stale_ones(tmp_path):
    write_outputs(tmp_path, {"orders.csv": "old", "policies/a.json": "old", "other.txt": "old"})
    (tmp_path / "policies" / "user.json").write_text("user")
    write_outputs(tmp_path, {"orders.csv": "new"}, supersedes=["policies/*.json"])
    expected = {"orders.csv": "new", "other.txt": "old", "policies/user.json": "user"}
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("is_edited", [False, True])
def test_write_outputs_keeps_user_file_unless_forced(tmp_path, is_edited):
    if is_edited:
        write_outputs(tmp_path, {"orders.csv": "item,order\nmilk,3\n"})
    (tmp_path / "orders.csv").write_text("item,order\nmilk,30\n")
    files = {"report.html": "new", "orders.csv": "new"}
    for function in (check_output_directory, write_outputs):
        with pytest.raises(InputError, match=r"did not write.*orders\.csv.*force"):
            function(tmp_path, files)
    assert read_files(tmp_path) == {"orders.csv": "item,order\nmilk,30\n"}
    write_outputs(tmp_path, files, force=True)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("to", ["c", "st", "csv"])
def test_write_outputs_recognizes_outputs_without_manifest(tmp_path, to):
    files = qcontrol.export(CONTROLLER, to).files | {"fixed.json": CONTROLLER.read_bytes()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    write_outputs(tmp_path, dict.fromkeys(files, "new"))
    assert read_files(tmp_path) == dict.fromkeys(files, "new")


def test_write_outputs_rejects_overwriting_input_even_when_forced(tmp_path):
    (source,) = write_outputs(tmp_path, {"orders.csv": "history"})
    with pytest.raises(InputError, match="overwrite the input"):
        write_outputs(
            tmp_path / ".." / tmp_path.name, {"orders.csv": "new"}, inputs=[source], force=True
        )
    assert source.read_text() == "history"


def test_write_outputs_keeps_earlier_files_on_full_disk(tmp_path, monkeypatch):
    write_outputs(tmp_path, {"a.json": "old", "b.html": "old"})
    errors = iter([None, OSError(28, "No space left on device")])

    def fake_fsync(descriptor):
        if error := next(errors, None):
            raise error

    monkeypatch.setattr(os, "fsync", fake_fsync)
    with pytest.raises(InputError, match="No space left"):
        write_outputs(tmp_path, {"a.json": "new", "b.html": "new"})
    assert read_files(tmp_path) == {"a.json": "old", "b.html": "old"}


def test_write_outputs_never_mixes_concurrent_runs(tmp_path):
    def write_run(run):
        files = {"orders.csv": str(run), f"policies/{run}.json": str(run)}
        write_outputs(tmp_path, files, supersedes=["policies/*.json"])

    map_in_threads(write_run, range(6), workers=6)
    files = read_files(tmp_path)
    assert len(files) == 2 and len(set(files.values())) == 1


def test_write_outputs_completes_commit_when_killed(tmp_path):
    journal = tmp_path / ".qcontrol-staging" / "journal.json"
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) as process:
        for is_present in (True, False):  # the second run has removed orders.csv
            while (tmp_path / "orders.csv").exists() != is_present:
                assert process.poll() is None
        process.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 2
    while journal.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    files = read_files(tmp_path)
    assert len(files) == 301 and len(set(files.values())) == 1


@pytest.mark.parametrize("finished_count", range(3))
def test_apply_renames_resumes_interrupted_journal(tmp_path, finished_count):
    renames = [["target", "old"], ["new", "target"]]
    for name in ("target", "new"):
        (tmp_path / name).write_text(name)
    for source, destination in renames[:finished_count]:
        (tmp_path / source).rename(tmp_path / destination)
    (tmp_path / "journal").write_text(json.dumps(renames))
    apply_renames(tmp_path / "journal")
    assert read_files(tmp_path) == {"old": "target", "target": "new"}


def test_apply_renames_rolls_back_after_error(tmp_path):
    for name in ("target", "new", "other"):
        (tmp_path / name).write_text(name)
    renames = [["target", "old"], ["new", "target"], ["other", "missing/other"]]
    (tmp_path / "journal").write_text(json.dumps(renames))
    with pytest.raises(FileNotFoundError):
        apply_renames(tmp_path / "journal")
    assert read_files(tmp_path) == {"target": "target", "new": "new", "other": "other"}


def test_lock_directory_rejects_second_run(tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "_LOCK_TIMEOUT_SECONDS", 0)
    with lock_directory(tmp_path), pytest.raises(InputError, match="Another qcontrol run"):
        run_in_background(lambda: write_outputs(tmp_path, {"a.txt": "new"}))()


def test_check_output_directory_rejects_unwritable_path_and_creates_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        check_output_directory(tmp_path / "file" / "out", ["orders.csv"])
    check_output_directory(tmp_path / "new" / "out", ["orders.csv"])
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
