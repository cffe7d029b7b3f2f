"""Prompt files as editors, scripts and spreadsheets save them."""

import csv
import io
import random
import re
import sys
from pathlib import Path

import pytest

from loopserve.batch.prompt_files import PromptEntry, read_prompts
from loopserve.batch.prompt_rows import Columns
from loopserve.errors import InputError

PROMPTS = ["12+34=", "Café, déjà vu; 5 €", 'two\nlines with "quotes"']


def table(delimiter: str = ",", header: str = "prompt", end: str = "\n", **options) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([["id", header, "note"], *([at, prompt, "x"] for at, prompt in enumerate(PROMPTS))])
    return text.getvalue().replace("x\n", f"x{end}").replace("note\n", f"note{end}")


def read(folder: Path, name: str, data: str | bytes, **options) -> list[PromptEntry]:
    path = folder / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_prompts(path, **options)


TABLES = {
    "plain": table(),
    "capitals": table(header=" PROMPT "),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "utf-8 mark": table().encode("utf-8-sig"),
    "utf-16": table("\t").encode("utf-16"),
    "utf-16 without a mark": table().encode("utf-16-be"),
    "utf-32": table().encode("utf-32"),
    "crlf": table(end="\r\n"),
    "cr": table(end="\r"),
    "sep line": "sep=:\n" + table(":"),
    "title rows": 'The "best prompt list,,\n,,\n' + table(),
    "blank rows": table().replace("x\n", "x\n\n , ,\n"),
    "code fence": f"```csv\n{table()}```\n",
}


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_a_table_gives_the_same_prompts(tmp_path, form):
    assert [entry.prompt for entry in read(tmp_path, "in.CSV", TABLES[form])] == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "prompts"),
    [
        ("in.txt", "a, b \r\n\r\n  \nc\u2028d", ["a, b ", "c\u2028d"]),
        ("in.txt", "    return 1\n\tx\t\n".encode("utf-16"), ["    return 1", "\tx\t"]),
        ("in.txt", 'prompt\n{"prompt": "a"}\n', ["prompt", '{"prompt": "a"}']),
        ("in.csv", 'id,prompt\r\n1, a \r\n2," b\r\nc\rd\n"\r\n', [" a ", " b\r\nc\rd\n"]),
        ("in.csv", "prompt\n  a\t\n", ["  a\t"]),
        ("in.csv", "id,messages,prompt\n1,,a\n2,,prompt\n", ["a", "prompt"]),
        ("in.csv", "Sent by,me\nDate,today\n\nid,prompt\n1,a\n", ["a"]),
        ("in.txt", "Be quick, prompt, and polite\nb\n", ["Be quick, prompt, and polite", "b"]),
        ("in.txt", '{braces} stay\n"so" do quotes', ["{braces} stay", '"so" do quotes']),
        ("in.tsv", "My sheet\n\nid\tPrompt\n1\ta, b\n".encode("utf-16"), ["a, b"]),
        ("in", "id,prompt\n1,a\n", ["a"]),
        ("in.json", '\ufeff[\r\n {\r\n  "prompt": "a"\r\n },\r\n " b"\r\n]\r\n', ["a", " b"]),
        ("in", '[\n "a",\n {"prompt_token_ids": [1]}\n]', ["a", {"prompt_token_ids": [1]}]),
        ("in", '{"prompt": "a"}\n', ["a"]),
        ("in.csv", 'Prompt\na, b; c\n"d, ""e""\nf"\n', ["a, b; c", 'd, "e"\nf']),
        ("in.csv", 'id, prompt\n1, "a, b"\n', ["a, b"]),
        ("in.csv", "prompt,\na,\nb\n", ["a", "b"]),
        ("in.jsonl", '{"Prompt": " a\\n", "id": 1}\n\n\ufeff{"prompt": "b"}', [" a\n", "b"]),
        ("in.jsonl", '{"prompt": null, "prompt_token_ids": [1, 2]}', [{"prompt_token_ids": [1, 2]}]),
    ],
)
def test_prompts_are_read_as_meant(tmp_path, name, data, prompts):
    assert [entry.prompt for entry in read(tmp_path, name, data)] == prompts


def test_a_cell_may_be_longer_than_the_csv_modules_limit(tmp_path):
    assert read(tmp_path, "in.csv", f"id,prompt\n1,{'a' * 200_000}\n")[0].text == "a" * 200_000


def test_origins_count_the_lines_of_the_file(tmp_path):
    entries = read(tmp_path, "in.csv", 'Title\n\nid,prompt\n1,"a\nb"\n\n2,c\n')
    assert [entry.origin for entry in entries] == [f"{tmp_path / 'in.csv'}, line {line}" for line in (4, 7)]


@pytest.mark.parametrize(("text", "encoding"), [("mąka i masło", "cp1250"), ("coûte", "mac_roman"), ("é", "utf-8")])
def test_a_stated_encoding_is_used(tmp_path, text, encoding):
    data = f"prompt\n{text}\n".encode(encoding.replace("utf-8", "utf-8-sig"))
    assert [entry.text for entry in read(tmp_path, "in.csv", data, encoding=encoding)] == [text]


@pytest.mark.parametrize("encoding", ["polish", "hex", "undefined", ""])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match="--encoding must name a text encoding"):
        read(tmp_path, "in.txt", "ab", encoding=encoding)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.txt", " \n", "holds no prompts"),
        ("in.csv", "prompt\n", "holds no prompts"),
        ("in.csv", "id,question\n1,a\n", "no column named 'prompt': its first row is 'id,question'"),
        ("in.csv", "prompt,Prompt\na,b\n", "line 1: more than one column"),
        ("in.csv", "id,prompt\n1,a\n2,\n", "line 3: the prompt is empty"),
        ("in.csv", "id,prompt\n1,a, b\n", "line 2: 3 cells under a header of 2"),
        ("in.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a cell starts with a double quote"),
        ("in.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n', "line 2: each line must be one JSON object"),
        ("in.json", '[\n{"prompt": "a"},\n]', "the file must be one JSON array"),
        ("in.jsonl", '["a"]\n["b"]', "line 2: the file must be one JSON array"),
        ("in.jsonl", '{"prompt": "a"}\n["b"]', "not an array"),
        ("in.json", '["a", 7]', "item 2: each item must be a JSON object or a string"),
        ("in.json", '["a", ""]', "item 2: the prompt is empty"),
        ("in.json", "[]", "holds no prompts"),
        ("in.csv", "messages,messages\n[],[]\n", "more than one column is named 'messages'"),
        ("in.jsonl", '"a"', "not a bare value"),
        ("in.jsonl", '{"text": "a"}', "line 1: no 'prompt' or 'prompt_token_ids'"),
        ("in.jsonl", '{"prompt": 12}', "prompt must be a string"),
        ("in.jsonl", '{"prompt": ""}', "the prompt is empty"),
        ("in.jsonl", '{"prompt": "a", "PROMPT": "b"}', "more than one field"),
        ("in.jsonl", '{"prompt_token_ids": [1, true]}', "must be a list of integers"),
        ("in.xlsx", b"PK\x03\x04\x14\x00", "Save it as CSV"),
        ("in.txt", b"first line\nsecond\x00\n", "line 2: a NUL"),
        ("in.txt", "é\n".encode() + b"\xe9\n", "line 2: not valid UTF-8"),
        ("in.csv", "prompt\nmąka\n".encode("cp1250"), "line 2: not valid UTF-8. Save the file as UTF-8 text, or name"),
        ("in.txt", "a\nb\n".encode("utf-8-sig") + b"\xe9", "line 3: not valid UTF-8."),
        ("in.txt", "a\nb\n".encode("utf-16") + b"c", "line 3: not valid UTF-16."),
        ("in.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: more than one field is named 'prompt'"),
        ("in.csv", "id,word\n1,quick\n2,prompt\n3,polite\n", "line 3 names the prompt's column, but full rows"),
        ("in", "Be quick, prompt, and polite\nEat, pray, love\n", "Give --input-format text or csv"),
        ("in.txt", "id\tprompt\n1\ta\n".encode("utf-16"), "Give --input-format text or csv"),
        ("in.txt", '{"prompt": "a"}\n', "Give --input-format text or jsonl"),
        ("in.txt", "Привет".encode("cp1251"), "Save the file as UTF-8"),
        ("in.txt", "アイス".encode("shift_jis"), "Save the file as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, data, message):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        read(tmp_path, name, data)
    assert str(tmp_path / name) in str(refusal.value)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path / "absent.txt", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            read_prompts(path)


def outcome(path: str | Path) -> list | str:
    try:
        return [entry.prompt for entry in read_prompts(path)]
    except InputError as error:
        return str(error).replace(str(path), "standard input") if path != "-" else str(error)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *(("in.csv", data) for form, data in TABLES.items() if form != "title rows"),
        ("in.csv", "row id,prompt,expected answer\n1,a,b\n"),
        ("in.csv", "id, prompt\n1, a\n"),
        ("in.jsonl", '{"messages": [{"role": "user", "content": "a"}]}'),
        ("in.jsonl", '{"custom_id": "a", "body": {"prompt": "a"}}'),
        ("in.jsonl", '{"question": "a"}\n'),
        ("in.jsonl", '```json\n{"prompt": "a"}\n```\n'),
        ("in.json", '[\n  {\n    "prompt": "a"\n  }\n]'),
        ("in.json", '{\n  "prompt": "a"\n}'),
        ("in.json", '["a", "b"]'),
        ("in.txt", "Hello, world\nGoodbye, moon\n"),
        ("in.txt", "1+1=\n2+2=\n\nprompt\n3+3=\n"),
        ("in.txt", 'Repeat this:\n{"prompt": "a"}\nid\tprompt\n'),
        ("in.txt", "id,question\n1,a\n"),
        ("in.txt", "[INST] a\n{braces} stay\n"),
        ("in.txt", "1,000+1=\n2,000+2=\n"),
    ],
)
def test_a_pipe_reads_as_the_file_does(tmp_path, monkeypatch, name, data):
    data = data.encode() if isinstance(data, str) else data
    (tmp_path / name).write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert outcome("-") == outcome(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "1+1=",
        "a\x1b[2J\x01é",
        '<meta charset="windows-1252"> é',
        '<meta charset="utf-16"> ab',
        '<?xml version="1.0" encoding="UTF-16"?>é',
        "# coding: latin-1 é",
        "%PDF-1.4 is which format, señor?",
        "a" * 300_000 + "é",
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_what_a_prompt_says_does_not_change_its_encoding(tmp_path, text):
    for encoding in ("utf-8", "utf-16"):
        assert read(tmp_path, "in.txt", text.encode(encoding))[0].text == text


@pytest.mark.parametrize("options", [{"form": "csv"}, {"columns": Columns("prompt")}])
def test_a_flag_makes_a_pipe_with_a_title_a_table(tmp_path, caplog, options):
    assert [entry.text for entry in read(tmp_path, "in", "Words\n\nprompt\npolite\n", **options)] == ["polite"]
    assert "the header is line 3, under a title of 1 line" in caplog.text


def test_any_text_comes_back_from_a_table_as_it_was_written(tmp_path):
    rng = random.Random(0)
    for delimiter in ",;\t|":
        prompts = ["".join(rng.sample([*' \t\r\n",;|é', "\r\n", "prompt", "a"], 11)) for _ in range(200)]
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
        assert [entry.text for entry in read(tmp_path, "in.csv", text.getvalue())] == prompts
