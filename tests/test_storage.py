import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qcontrol
from qcontrol import InputError
from qcontrol.storage import encode_saved

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("*.json"))
CONTROLLER = Path(__file__).parent / "fixtures" / "controller.json"
parametrize_fixtures = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 10**12) | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


def test_load_reproduces_outputs_of_format_1_controller():
    controller = qcontrol.load(CONTROLLER)
    controller.reset(measurement=20, output=10)
    # The integral is 6 and then 9, and the table doubles kp and halves kd.
    assert [controller.update(24, 20), controller.update(24, 21)] == pytest.approx([22, 20.5])
    added_keys = {"fault_timeout": 5.0, "fault_output": None, "poor_fit_reasons": []}
    expected = json.loads(CONTROLLER.read_bytes())["content"] | added_keys
    assert json.loads(controller.to_bytes())["content"] == expected


def test_load_keeps_tuning_conditions_of_controller():
    tuned_for = qcontrol.load(CONTROLLER.with_name("tuned-controller.json")).tuned_for
    assert (tuned_for.setpoints, tuned_for.has_time_unit) == ((20, 60), True)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text[:-40], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: '{"kp": 1}', "not saved by qcontrol"),
        (lambda text: text.replace('"kp": 2.0', '"kp": 20.0'), "edited"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
    ],
)
def test_load_names_cause_for_corrupt_file(tmp_path, corrupt, cause):
    (tmp_path / "saved.json").write_text(corrupt(CONTROLLER.read_text()))
    with pytest.raises(InputError, match=cause):
        qcontrol.load(tmp_path / "saved.json")


@parametrize_fixtures
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_load_accepts_reformatted_json(tmp_path, fixture, encoding):
    text = json.dumps(json.loads(fixture.read_bytes()), indent=1, sort_keys=True)
    (tmp_path / "saved.json").write_text(text, encoding=encoding, newline="\r\n")
    assert type(qcontrol.load(tmp_path / "saved.json")) is type(qcontrol.load(fixture))


def test_load_rejects_directory_without_study(tmp_path):
    with pytest.raises(InputError, match="directory with no study"):
        qcontrol.load(tmp_path)


def loads_or_raises_input_error(path, expected_type):
    try:
        return type(qcontrol.load(path)) is expected_type
    except InputError:
        return True


@parametrize_fixtures
@given(
    relative_offset=st.floats(0, 1), deleted_count=st.integers(0, 9), inserted=st.binary(max_size=4)
)
def test_load_raises_only_input_error_for_corrupt_bytes(
    tmp_path_factory, fixture, relative_offset, deleted_count, inserted
):
    content, path = fixture.read_bytes(), tmp_path_factory.getbasetemp() / "bytes.json"
    offset = int(relative_offset * len(content))
    path.write_bytes(content[:offset] + inserted + content[offset + deleted_count :])
    assert loads_or_raises_input_error(path, type(qcontrol.load(fixture)))


@parametrize_fixtures
@settings(max_examples=150)
@given(data=st.data(), value=json_values)
def test_load_raises_only_input_error_for_invalid_content(tmp_path_factory, fixture, data, value):
    saved, path = json.loads(fixture.read_bytes()), tmp_path_factory.getbasetemp() / "content.json"
    container, key = saved, "content"
    while (
        isinstance(container[key], dict | list) and container[key] and data.draw(st.integers(0, 5))
    ):
        container = container[key]
        key = data.draw(
            st.sampled_from(list(container) if isinstance(container, dict) else [0, -1])
        )
    container[key] = value
    path.write_bytes(encode_saved(saved["kind"], saved["content"]))
    assert loads_or_raises_input_error(path, type(qcontrol.load(fixture)))
