import pytest

from loopserve.checkpoint import eos_token_ids, read_config
from loopserve.errors import CheckpointError, ConfigError


def test_overrides_replace_entries_of_a_config_saved_on_windows(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": 1,\r\n"b": {"x": 1}\r\n}\r\n')
    assert read_config(tmp_path, {"b": {"y": 2}, "c": None}) == {"a": 1, "b": {"y": 2}, "c": None}
    with pytest.raises(ConfigError, match="hf_overrides"):
        read_config(tmp_path, '{"a": 2}')


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "is missing"),
        (b'{"a": 1,}', "is not valid JSON.*line 1"),
        pytest.param(b"[" * 100_000, "is not valid JSON", id="deep"),
        (b"[1]", "must hold a JSON object"),
        ("{}".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, data, message):
    if data is not None:
        (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"config.json {message}"):
        read_config(tmp_path)


@pytest.mark.parametrize(("value", "expected"), [(0, {0}), ([1, 2], {1, 2}), (None, set()), (-1, set())])
def test_the_generation_config_adds_eos_ids(tmp_path, value, expected):
    assert eos_token_ids(tmp_path, {"eos_token_id": value}) == expected
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert eos_token_ids(tmp_path, {"eos_token_id": value}) == expected | {2, 7}


@pytest.mark.parametrize("value", ["</s>", [1.5], True])
def test_an_eos_id_must_be_an_integer(tmp_path, value):
    with pytest.raises(CheckpointError, match=r"eos_token_id in .*config\.json"):
        eos_token_ids(tmp_path, {"eos_token_id": value})
