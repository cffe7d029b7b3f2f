"""The flags for structured output, and constraints in a batch file's rows."""

import json

import pytest

SCHEMA = '{\r\n"enum": ["é"]\r\n}\r\n'


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--json-schema", SCHEMA], '"é"'),
        (["--json-schema", "schema.json"], '"é"'),
        (["--json-object", "--max-tokens=1"], "{"),
        (["--regex", "x{2}"], "xx"),
        (["--choice", "x", "--choice", "46"], "46"),
        (["--grammar", 'start: "a" "b"'], "ab"),
        (["--grammar", "rules.lark"], "cd"),
    ],
)
def test_each_flag_constrains_the_answer(run, tmp_path, monkeypatch, flags, wanted):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_bytes(SCHEMA.encode("utf-16"))
    (tmp_path / "rules.lark").write_bytes('start: "c" d\r\n\r\nd: "d"\r\n'.encode("utf-8-sig"))
    status, out, _ = run("generate", "12+34=", "--temperature=0", *flags)
    assert status == 0 and f"> 12+34=\n{wanted}\n" in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json-schema", "missing.json"], "cannot read missing.json"),
        (["--json-schema", '{"not": {}}'], '"not"'),
        (["--regex", "a", "--json-object"], "exclude each other"),
    ],
)
def test_a_bad_flag_is_refused(run, flags, cause):
    status, _, err = run("generate", "12+34=", *flags)
    assert status and cause in err


def test_a_rows_constraint_replaces_the_flags(run, tmp_path):
    chat = {"messages": [{"role": "user", "content": "1+2"}]}
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": True}}}
    rows = [{"prompt": "1+2="}, {"prompt": "1+2=", "sampling_params": {"structured_outputs": {"choice": ["b"]}}}]
    requests = [chat, chat | {"structured_outputs": {"regex": "c"}}, chat | {"response_format": schema}]
    requests = [{"url": "/v1/chat/completions", "method": "POST", "body": body} for body in requests]
    found = []
    for name, records in (("rows", rows), ("requests", requests)):
        (source := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        status, out, err = run("generate", "--input", source, "--regex", "a", "--output", "-")
        assert status == 0, err
        found += map(json.loads, out.splitlines())
    assert [line["text"] for line in found[:2]] == ["a", "b"]
    assert [line["response"]["body"]["choices"][0]["message"]["content"] for line in found[2:]] == ["a", "c", "true"]
