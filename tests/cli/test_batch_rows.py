"""What a batch's rows may hold, and the forms of its results."""

import csv
import json

import pytest

from loopserve.batch.job import Job
from loopserve.batch.prompt_files import read_prompts
from loopserve.sampling_params import SamplingParams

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
    assert [line["text"] for line in results] == ["46", "4", "4", "77", "4"]
    first = results[0]
    assert (first["id"], first["messages"], first["input_text"], first["score"]) == (7, QUESTION, "mine", None)
    assert "other" not in first
    assert [line.get("custom_id") for line in results] == [None, "b", "b", None, None]
    assert "read as settings: 'max_tokens'" in err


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
    given, added = ({"role": "system", "content": text} for text in ("own", "added"))
    path = tmp_path / "in.jsonl"
    path.write_text(lines({"prompt": "12+34"}, {"messages": QUESTION}, {"messages": [given, *QUESTION]}))
    tasks, _ = Job(read_prompts(path), SamplingParams(), chat=False, system="added").check(None)
    assert [task.prompt["messages"] for task in tasks] == [[added, *QUESTION], [added, *QUESTION], [given, *QUESTION]]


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
        ("a", chat, {"model": "demo", "messages": QUESTION, "n": 2, "logprobs": True, "top_logprobs": 1}),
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
    target, texts = tmp_path / "out.CSV", ["=1+1", "+A1", "-1+2", "-1e", "-1\n=A1", "@SUM(1)", "\t1", " =1"]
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
        (["--ignore-column", "seed"], "no column named 'seed'"),
        (["--input-format", "text", "--keep-column", "id"], "other columns, such as 'id'"),
        (["--input-format", "xml"], "--input-format must be"),
        (["--input-format", "jsonl"], "each line must be one JSON object"),
    ],
)
def test_flags_that_do_not_fit_the_input_are_refused(run, flags, message):
    status, _, err = run("generate", "-i", "-", "-o", "-", *flags, stdin="id,prompt\n1,1+1=\n")
    assert (status, message in err) == (1, True)


def test_csv_results_keep_numbers_and_spaces(run, tmp_path):
    target, texts = tmp_path / "out.csv", ["-5", " -3.5", "+1", "-1,000.25", "-.5e-3", "-7%\n", " a ", "a\r\nb", "007"]
    rows = [{"prompt": "1", "kept": text} for text in texts]
    run("generate", "-i", "-", "-o", target, "--keep-column", "kept", "--max-tokens", 1, stdin=lines(*rows))
    with target.open(encoding="utf-8-sig", newline="") as file:
        assert [row["kept"] for row in csv.DictReader(file)] == texts


def test_bare_fields_and_columns_give_what_sampling_params_gives(batch):
    settings = {"max_tokens": 5, "exit_threshold": 1.0, "ignore_eos": True, "stop": "-3", "exit_rule": "gate"}
    (wanted,), _ = batch(lines({"prompt": "96+149-30=", "sampling_params": settings}))
    assert (wanted["text"], set(wanted["exit_depths"])) == ("245", {4})
    assert batch(lines({"prompt": "96+149-30=", **settings}))[0] == [wanted]
    table = "prompt;Max new tokens;exit-threshold;ignore_eos;stop;exit_rule;seed\n96+149-30=;5.0;1;TRUE;-3;gate;\n"
    assert batch(table)[0] == [wanted]


@pytest.mark.parametrize("cell", ["1.000", "1,000", "n/a"])
def test_a_cell_that_is_no_plain_number_is_refused(run, cell):
    status, _, err = run("generate", "-i", "-", stdin=f"prompt;max_tokens\n1+1=;{cell}\n")
    assert status == 1 and "line 2: max_tokens must be an integer" in err


def test_a_row_takes_constraints_and_vllms_neutral_fields(batch):
    rows = {"prompt": "12+34=", "regex": "9"}, {"prompt": "12+34=", "sampling_params": {"flat_logprobs": False}}
    assert [line["text"] for line in batch(lines(*rows))[0]] == ["9", "46"]


def test_a_stored_continuation_keeps_all_its_keys(tmp_path):
    prompt = {"prompt_token_ids": [1, 2], "prompt_exit_depths": [0, 3], "end_of_turn_ids": [7], "cache_salt": "a"}
    (tmp_path / "in.jsonl").write_text(lines(prompt))
    (task,), _ = Job(read_prompts(tmp_path / "in.jsonl"), SamplingParams(), chat=False).check(None)
    assert task.prompt == prompt


def test_an_ignored_column_is_data(batch):
    data = "prompt,n,model,sampling_params,body\n12+34=,3,Beetle,greedy,Dear reader\n"
    flags = [f"--ignore-column={name}" for name in ("N", "model", "sampling_params")]
    (result,), err = batch(data, *flags, "--keep-column", "*")
    assert [result[name] for name in ("text", "n", "model", "body")] == ["46", "3", "Beetle", "Dear reader"]
    assert "read as settings" not in err


def test_a_rows_system_message_and_chat_options_reach_the_template(tmp_path):
    tools = [{"type": "function", "function": {"name": "add"}}]
    path = tmp_path / "in.jsonl"
    path.write_text(lines({"prompt": "12+34", "system": "row"}, {"messages": QUESTION, "system": "", "tools": tools}))
    tasks, _ = Job(read_prompts(path), SamplingParams(), chat=False, system="flag").check(None)
    assert [task.prompt for task in tasks] == [
        {"messages": [{"role": "system", "content": "row"}, *QUESTION]},
        {"messages": [{"role": "system", "content": "flag"}, *QUESTION], "tools": tools},
    ]


def test_a_request_for_another_model_needs_that_name_served(run, batch):
    pytest.importorskip("fastapi")
    data = lines({"custom_id": "a", "body": {"model": "org/other", "prompt": "12+34="}})
    status, out, err = run("generate", "-i", "-", "-o", "-", stdin=data)
    assert (status, out, "asks for the model 'org/other', and 'demo' is running" in err) == (1, "", True)
    (result,), _ = batch(data, "--served-model-name", "org/other", "--prompt-logprobs", 0)
    (choice,) = result["response"]["body"]["choices"]
    assert (choice["text"], len(choice["prompt_logprobs"])) == ("46", 6)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "1", "body": {"temprature": 1, "n": 2}}, "body has the unknown setting 'temprature'"),
        (
            {"prompt": "1", "body": {"to": "a"}},
            "body has the unknown setting 'to'. If it is data, give --ignore-column",
        ),
        ({"prompt": "1", "sampling_params": [1]}, "sampling_params must be a JSON object"),
        ({"prompt": "1", "sampling_params": {"model": "other"}}, "the row asks for the model 'other'"),
        ({"prompt": "1", "model": "other"}, "the row asks for the model 'other'"),
        ({"prompt": "1", "temperature": "warm"}, "temperature must be a number"),
        ({"prompt": "1", "n": 1, "sampling_params": {"n": 2}}, "n is set twice"),
        ({"prompt": "1", "response_format": {}}, "the row has the unknown setting 'response_format'"),
        ({"prompt": "1", "extra_body": {"top_k": 2}}, "the row has the unknown setting 'extra_body'"),
        ({"prompt_token_ids": [1], "system_prompt": "a"}, "system needs a prompt as text"),
        ({"prompt": "1", "top_p": 0.9}, "top_p does nothing at the default temperature of 0"),
        ({"prompt": "1", "tools": [{}]}, "tools needs messages"),
        ({"prompt_token_ids": [1], "system": "a"}, "system needs a prompt as text"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, "the row has two system messages"),
        ({"body": {"prompt": "1"}, "seed": 1}, "a request in OpenAI's format takes its settings in body, not in seed"),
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
