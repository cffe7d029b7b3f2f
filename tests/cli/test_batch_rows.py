"""What a batch's rows may hold, and the forms of its results."""

import csv
import json

import pytest

from loopserve.cli.job import Job
from loopserve.cli.prompt_files import read_prompts
from loopserve.params import SamplingParams

QUESTION = [{"role": "user", "content": "12+34"}]


def lines(*rows: object) -> str:
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


@pytest.fixture
def batch(run):
    def batch(data: str, *flags: object) -> tuple[list[dict], str]:
        status, out, err = run("generate", "-i", "-", "-o", "-", *flags, stdin=data)
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()], err

    return batch


def test_rows_have_their_own_prompts_settings_and_ids(batch):
    data = lines(
        {"ID": 7, "messages": QUESTION, "text": "mine", "score": float("nan"), "other": 1},
        {"custom_id": "b", "prompt": "12+34=", "sampling_params": {"max_tokens": 1, "n": 2, "seed": None}},
        {"prompt": "12+34=", "body": {"logit_bias": {"55": 100}, "max_completion_tokens": 2}},
        {"prompt": "12+34=", "max_tokens": 1, "body": "Dear reader"},
    )
    results, err = batch(data, "--keep-column", "text", "--keep-column", "Score")
    assert [line["text"] for line in results] == ["46", "4", "4", "77", "46"]
    first = results[0]
    assert (first["id"], first["messages"], first["input_text"], first["score"]) == (7, QUESTION, "mine", None)
    assert "other" not in first
    assert [line.get("custom_id") for line in results] == [None, "b", "b", None, None]
    assert "not used as a setting: 'max_tokens'" in err


def test_a_table_names_its_prompt_column_and_holds_settings(batch):
    data = 'The Question;Gold;sampling_params\n12+34=;46;\n12+34=;4;"{""max_tokens"": 1}"\n'
    results, _ = batch(data, "--prompt-column", "the question", "--keep-column", "*")
    assert [(line["text"], line["Gold"]) for line in results] == [("46", "46"), ("4", "4")]


def test_the_figures_count_each_rows_own_loop_limit(run):
    data = lines({"messages": QUESTION, "sampling_params": {"max_loops": 2, "exit_threshold": 1}})
    out = run("generate", "-i", "-", stdin=data).out
    assert "> 12+34\n" in out
    assert "mean loops 2.00 of 2\nKV saved 0%" in out


def test_a_system_message_goes_to_rows_without_one(tmp_path):
    own, added = ({"role": "system", "content": text} for text in ("own", "added"))
    path = tmp_path / "in.jsonl"
    path.write_text(lines({"prompt": "12+34"}, {"messages": QUESTION}, {"messages": [own, *QUESTION]}))
    tasks, _ = Job(read_prompts(path), SamplingParams(), chat=False, system="added")._tasks(None)
    assert [task.prompt["messages"] for task in tasks] == [[added, *QUESTION], [added, *QUESTION], [own, *QUESTION]]


def test_bad_rows_are_all_listed_and_keep_their_places(run, batch):
    bad = ["{oops", {"prompt": ""}, {"messages": "hi"}, {"prompt": "1", "sampling_params": {"temprature": 1}}]
    bad += [{"prompt": "1", "sampling_params": {"top_p": 7}}]
    data = lines({"prompt": "1+1="}, *bad, {"prompt_token_ids": [99999]}, {"prompt": "12+34="})
    status, out, err = run("generate", "-i", "-", "-o", "-", stdin=data)
    assert (status, out) == (1, "")
    assert "5 bad rows" in err
    assert "Did you mean 'temperature'?" in err
    results, err = batch(data, "--skip-bad-rows")
    assert [(line["prompt_index"], line["text"]) for line in results] == [(0, "2"), (7, "46")]
    assert all(f"Skipped standard input, line {number}: " in err for number in range(2, 8))


def test_openai_requests_get_openai_results(batch):
    pytest.importorskip("fastapi")
    types = pytest.importorskip("openai.types")
    chat, plain = "/v1/chat/completions", "/v1/completions"
    requests = [
        ("a", chat, {"model": "any", "messages": QUESTION, "n": 2, "logprobs": True, "top_logprobs": 1}),
        ("b", plain, {"prompt": "12+34=", "max_tokens": 1, "echo": True}),
        ("c", "/v1/embeddings", {"input": "x"}),
        ("d", chat, {"messages": QUESTION, "nonsense": 1}),
        ("a", chat, {"messages": QUESTION}),
    ]
    data = lines(*({"custom_id": name, "method": "POST", "url": url, "body": body} for name, url, body in requests))
    results, _ = batch(data, "--skip-bad-rows", "--max-tokens", 2)
    assert [line["custom_id"] for line in results] == list("abcda")
    assert [line["error"] is None for line in results] == [True, True, False, False, False]
    answer = types.chat.ChatCompletion.model_validate(results[0]["response"]["body"])
    assert [(choice.message.content, choice.finish_reason) for choice in answer.choices] == [("46", "length")] * 2
    assert [entry.top_logprobs[0].token for entry in answer.choices[0].logprobs.content] == ["4", "6"]
    assert answer.usage.completion_tokens == 4
    assert types.Completion.model_validate(results[1]["response"]["body"]).choices[0].text == "12+34=4"
    assert batch(data, "--skip-bad-rows", "--max-tokens", 2, "--no-enable-prefix-caching")[0] == results


def test_csv_results_hold_no_formulas(run, tmp_path):
    target, texts = tmp_path / "out.CSV", ["=1+1", "+1", "-1+2", "@SUM(1)", "\t1", " =1"]
    rows = [{"id": text, "prompt": text, "=note": 1} for text in texts] + [{"id": -1, "prompt": 'é, "a"\nb'}]
    run("generate", "-i", "-", "-o", target, "--keep-column", "*", "--max-tokens", 1, stdin=lines(*rows))
    assert target.read_bytes().startswith(b"\xef\xbb\xbfprompt_index,id,'=note,prompt,text,")
    with target.open(encoding="utf-8-sig", newline="") as file:
        *guarded, plain = csv.DictReader(file)
    assert [(row["id"], row["prompt"]) for row in guarded] == [(f"'{text}",) * 2 for text in texts]
    assert (plain["id"], plain["prompt"], len(json.loads(plain["token_ids"]))) == ("-1", 'é, "a"\nb', 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep-column", "gold"], "no column named 'gold'"),
        (["--prompt-column", "question"], "no column named 'question'"),
        (["--input-format", "xml"], "--input-format must be"),
        (["--input-format", "jsonl"], "each line must be one JSON object"),
    ],
)
def test_flags_that_do_not_fit_the_input_are_refused(run, flags, message):
    status, _, err = run("generate", "-i", "-", "-o", "-", *flags, stdin="id,prompt\n1,1+1=\n")
    assert (status, message in err) == (1, True)


@pytest.mark.parametrize(
    ("name", "data", "noted"),
    [
        ("in.csv", 'prompt,body\n1+1=,"{{name}}, hello"\n', True),
        ("in.csv", "prompt,body,Body\n1+1=,a,b\n", False),
        ("in.jsonl", lines({"prompt": "1+1=", "body": {"to": "a", "html": "b"}}), True),
    ],
)
def test_a_body_that_names_no_setting_is_data(tmp_path, capsys, name, data, noted):
    (tmp_path / name).write_text(data)
    assert [(row.prompt, row.settings) for row in read_prompts(tmp_path / name)] == [("1+1=", {})]
    assert ("body names no setting" in capsys.readouterr().err) == noted


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("in.csv", "prompt,sampling_params\n1+1=,greedy\n", "sampling_params is not JSON"),
        ("in.csv", "prompt,sampling_params\n1+1=,{'n': 2}\n", "sampling_params is not JSON"),
        ("in.csv", "prompt,sampling_params\n1+1=,0.7\n", "sampling_params is not a JSON object"),
        ("in.csv", "prompt,sampling_params,sampling_params\n1+1=,{},\n", "sampling_params names more than one"),
        ("in.csv", "prompt,prompt_token_ids\n1+1=,[49 43]\n", "prompt_token_ids is not JSON"),
        ("in.csv", "prompt,prompt_token_ids\n1+1=,4\n", "prompt_token_ids is not a list of token ids"),
        ("in.csv", "prompt,prompt_token_ids\n1+1=,[]\n", "prompt_token_ids is not a list of token ids"),
        ("in.csv", "messages,prompt,Messages\n3,1+1=,4\n", "messages names more than one"),
        ("in.jsonl", lines({"prompt": "1+1=", "sampling_params": "T=0"}), "sampling_params is not JSON"),
        ("in.jsonl", lines({"prompt": "1+1=", "sampling_params": [1]}), "sampling_params is not a JSON object"),
        ("in.jsonl", lines({"prompt": "1+1=", "body": {"n": 2, "html": ""}}), "body has 'html', which is no setting"),
        ("in.jsonl", lines({"prompt": "1+1=", "body": "{'max_tokens': 1}"}), "body is not JSON"),
    ],
)
def test_other_data_under_our_names_is_passed_over_beside_a_prompt(tmp_path, capsys, name, data, reason):
    (tmp_path / name).write_text(data)
    assert [(row.prompt, row.settings) for row in read_prompts(tmp_path / name)] == [("1+1=", {})]
    assert reason in capsys.readouterr().err


def test_one_note_counts_the_rows_and_the_column_can_be_kept(batch):
    data = 'prompt,sampling_params\n12+34=,a\n12+34=,"{""max_tokens"": 1}"\n12+34=,b\n'
    results, err = batch(data, "--keep-column", "sampling_params")
    assert [(line["text"], line["sampling_params"][0]) for line in results] == [("46", "a"), ("4", "{"), ("46", "b")]
    assert "line 2: sampling_params is not JSON, so it is not used. It is also passed over in 1 other row." in err


def test_a_chat_takes_a_tables_text_and_not_its_ids(batch):
    (result,), err = batch("prompt,prompt_token_ids\n12+34,[49]\n", "--chat")
    assert result["text"] == "46" and "prompt_token_ids cannot go through a chat template" in err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "1", "body": {"temprature": 1, "n": 2}}, "body has the unknown setting 'temprature'"),
        ({"prompt": "1", "body": {"max_new_tokens": 1}}, "body has the unknown setting"),
        ({"prompt": "1", "sampling_params": {"n": 1, "html": ""}}, "sampling_params has the unknown setting"),
        ({"prompt": "1", "prompt_token_ids": "1 2"}, "prompt_token_ids must be JSON"),
        ({"messages": QUESTION, "body": "{'max_tokens': 1}"}, "body must be JSON"),
        ({"messages": QUESTION, "body": {"n": 1, "html": ""}}, "body has the unknown setting 'html'"),
        ({"messages": QUESTION, "sampling_params": "greedy"}, "sampling_params must be JSON"),
        ({"messages": [{"from": "human", "value": "1"}]}, "messages[0] needs a role"),
        ({"messages": [*QUESTION, {"role": "User"}]}, "messages[1] has the unknown role 'User'. Did you mean 'user'?"),
        ({"messages": [{"role": "robot", "content": "1"}]}, "messages[0].role must be system, developer, user"),
    ],
)
def test_faulty_settings_and_roles_are_refused(run, row, message):
    status, _, err = run("generate", "-i", "-", stdin=lines(row))
    assert status == 1 and f"line 1: {message}" in err


def test_a_json_array_gives_the_results_of_json_lines(batch):
    rows = [{"id": 7, "messages": QUESTION}, {"prompt": "12+34=", "sampling_params": {"max_tokens": 1}}]
    assert batch(json.dumps([*rows, "1+1="], indent=2))[0] == batch(lines(*rows, {"prompt": "1+1="}))[0]


@pytest.mark.parametrize("name", ["in.txt", "in"])
@pytest.mark.parametrize("words", [["Messages", "Inbox"], ["Translate these", "messages", "please"]])
def test_the_word_messages_in_text_lines_is_no_header(tmp_path, name, words):
    (tmp_path / name).write_text(lines(*words))
    assert [row.prompt for row in read_prompts(tmp_path / name)] == words
