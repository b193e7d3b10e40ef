import dataclasses

import numpy as np
import pytest

import plants
import qcontrol
from qcontrol import InputError, memory
from qcontrol.learning.results.saved_arrays import SavedArray
from qcontrol.storage import encode_saved, read_saved


def declare_array(shape, dtype="<f8"):
    return {"type": dtype, "shape": shape, "data": b""}


@pytest.fixture
def content(tmp_path):
    return read_saved(qcontrol.train(plants.CliffWalk(), steps=100).save(tmp_path / "a")).content


def load_content(content, tmp_path):
    (tmp_path / "b").write_bytes(encode_saved("training", content))
    return qcontrol.load(tmp_path / "b")


@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        ("q", declare_array([2**25, 4]), r"'q' must have shape \(48, 4\)"),
        ("visits", declare_array([48, 4], "S9999999"), "numeric dtype"),
        ("greedy", declare_array([48], [["a", "(9999999,)i8"]]), "numeric dtype"),
        ("values", declare_array([2**20, 48, 4]), r"at most \(1, 48, 4\)"),
        ("log", declare_array([2**27]), r"at most \(1,\)"),
        ("model_outcomes", declare_array([2**27]), "at most"),
        ("padding", declare_array([2**27]), "unknown key"),
    ],
)
def test_load_rejects_oversized_array_before_decompressing(
    key, array, message, content, tmp_path, monkeypatch
):
    monkeypatch.delattr(SavedArray, "decompress_array")
    (content if key in content else content["checkpoint"])[key] = array
    with pytest.raises(InputError, match=message):
        load_content(content, tmp_path)


def test_load_checks_total_size_against_memory(content, tmp_path, monkeypatch):
    monkeypatch.delattr(SavedArray, "decompress_array")
    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 10**9)
    content["grid"]["edges"] = [list(range(5001))] * 2
    content["grid"]["names"] = ["x", "y"]
    content["q"] = content["visits"] = declare_array([5000**2, 4])  # 0.8 GB each
    content["greedy"] = declare_array([5000**2])
    with pytest.raises(InputError, match=r"needs 1\.9 GB"):
        load_content(content, tmp_path)


def test_decompress_spans_chunks_and_detects_truncation():
    values = np.arange(2_200_000).reshape(-1, 4)
    saved = SavedArray.from_array(values)
    assert np.array_equal(saved.decompress_array(), values)
    with pytest.raises(ValueError, match="truncated"):
        dataclasses.replace(saved, data=saved.data[:1000]).decompress_array()
