"""The model for lm-eval, and `loopserve eval --tasks`, on small local tasks."""

import json
import os
import signal
from dataclasses import replace

import pytest

lm_eval = __import__("lm_eval") if os.environ.get("CI") else pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.defaults import default_gen_kwargs  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from loopserve import SamplingParams  # noqa: E402
from loopserve.batch.journal import Journal  # noqa: E402
from loopserve.errors import InvalidRequestError  # noqa: E402
from loopserve.evaluation import tasks  # noqa: E402
from loopserve.evaluation.lm_eval_model import LoopserveLM  # noqa: E402
from loopserve.evaluation.samples import Sample  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_ENGINE = ("--max-num-seqs", 2, "--kv-cache-memory-bytes", "8MB")
SUMS = [
    {"q": "96+149-30=", "a": "245-30=215", "other": "245-30=216"},
    {"q": "512-87+260=", "a": "425+260=685", "other": "435+260=695"},
    {"q": "12+34=", "a": "47", "other": "46"},
]
FACTS = [
    {"q": "The capital of France is", "a": " Paris", "other": " a small café"},
    {"q": "Water freezes at 0 degrees and boils at", "a": " 100 degrees", "other": " noon"},
]
KINDS = {
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{a}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{[other, a]}}",
        "doc_to_target": 1,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{q}}{{a}}"},
}


def write_tasks(folder, documents):
    (folder / "data.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
    for name, kind in KINDS.items():
        config = {"task": name, "doc_to_text": "{{q}}", "target_delimiter": "", **common, **kind}
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    group = {"group": "both", "task": ["pick"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(json.dumps(group))
    return folder


@pytest.fixture(autouse=True)
def only_local_tasks(monkeypatch):
    """Listing lm-eval's own thousands of tasks takes seconds, and so does describing the machine."""
    monkeypatch.setattr(tasks, "TaskManager", lambda **given: TaskManager(include_defaults=False, **given))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def evaluate(run, tmp_path):
    write_tasks(tmp_path, SUMS)

    def evaluate(names, *flags, status=0):
        output = tmp_path / "out.jsonl"
        result = run("eval", "--tasks", names, "--include-path", tmp_path, "-o", output, *SMALL_ENGINE, *flags)
        assert result.status == status, result.err
        return result, [json.loads(line) for line in output.read_text().splitlines()] if output.exists() else None

    return evaluate


def requests(kind, *arguments):
    return [Instance(kind, {}, each, at) for at, each in enumerate(arguments)]


def test_log_likelihoods_honour_the_exit_rule(make_llm):
    llm, totals = make_llm(), set()
    for settings in ({"exit_threshold": 1.0}, {"exit_threshold": 0.2}, {"exit_rule": "entropy", "exit_threshold": 3.0}):
        model = LoopserveLM(llm, **settings)
        sample = llm.generate("96+149-30=", SamplingParams(temperature=0, max_tokens=8, **settings))[0].outputs[0]
        pairs = ("96+149-30=", sample.text), ("96+149-30=", "99"), ("96+149-30=", "")
        right, wrong, empty = model.loglikelihood(requests("loglikelihood", *pairs))
        assert right == (pytest.approx(sample.cumulative_logprob, abs=1e-4), True)
        assert not wrong[1] and empty == (0, True)
        (rolling,) = model.loglikelihood_rolling(requests("loglikelihood_rolling", ("1+2+3=3+3=6",)))
        scored = llm.score([[model.prefix_token_id]], [list(b"1+2+3=3+3=6")], SamplingParams(**settings))[0].outputs[0]
        assert rolling == pytest.approx(scored.cumulative_logprob, abs=1e-3)
        totals.add(round(rolling, 2))
    assert len(totals) == 3


def test_repeated_requests_differ_and_unknown_settings_are_refused(make_llm):
    model = LoopserveLM(make_llm())
    drawn = requests("generate_until", *[("12+34=", {"do_sample": True, "temperature": 5.0, "max_gen_toks": 4})] * 4)
    assert len(set(texts := model.generate_until(drawn))) > 1 and model.generate_until(drawn) == texts
    with pytest.raises(InvalidRequestError, match="num_beams=4"):
        model.generate_until(requests("generate_until", ("1+1=", {"num_beams": 4})))


def test_a_response_runs_to_its_end_and_a_stump_counts_only_at_the_tasks_own_length(make_llm):
    llm, prompt = make_llm(), "96+149-30="

    def respond(task_settings, **settings):
        model = LoopserveLM(llm, **settings)
        (text,) = model.generate_until(requests("generate_until", (prompt, task_settings)))
        return text, model.get_model_info()["truncated"]

    assert respond({"max_gen_toks": 3}) == ("245", 1)
    assert respond({"max_gen_toks": 99}, max_tokens=3) == ("", 1)
    assert respond({"until": ["="], "stop": "-"}) == ("245", 0)
    assert respond({"until": ["-", "5"]}, think_end_token="=") == ("21", 0)
    defaults = Instance("generate_until", {}, (prompt, default_gen_kwargs("\n\n")), 0)
    assert LoopserveLM(llm)._generation_params(defaults).max_tokens is None


def test_a_task_that_repeats_greedy_samples_is_refused(make_llm):
    request = Instance("generate_until", {}, ("1+1=", {}), 0, metadata=("task", 0, 4))
    with pytest.raises(InvalidRequestError, match="4 samples of each prompt"):
        LoopserveLM(make_llm()).generate_until([request])


def test_contexts_are_cut_to_the_model_and_never_to_the_kv_pool(make_llm):
    long = requests("loglikelihood", ("1+" * 100, "1"), ("1+", "1"))
    with pytest.raises(InvalidRequestError, match="KV pool"):
        LoopserveLM(make_llm(kv_cache_memory_bytes=100_000)).loglikelihood(long)
    model = LoopserveLM(make_llm(max_model_len=16))
    model.loglikelihood(long)
    model.loglikelihood_rolling(requests("loglikelihood_rolling", ("1+" * 20,), ("1+",)))
    assert model.get_model_info()["truncated_contexts"] == 2


def test_a_context_that_attends_both_ways_is_cut_to_one_tick(make_llm, monkeypatch):
    llm, prompts = make_llm(max_num_batched_tokens=16), []
    scored = Sample("1", [49], [4], "length", -1.0, 1, None)
    shape = replace(llm.engine.info.shape, prefix_lm=True)
    monkeypatch.setattr(llm.engine, "info", replace(llm.engine.info, shape=shape))
    model = LoopserveLM(llm, run=lambda queries: prompts.extend(query.prompt for query in queries) or [[scored]])
    model.loglikelihood(requests("loglikelihood", ("1+" * 20, "1")))
    assert (len(prompts[0]["prompt_token_ids"]), model.truncated_contexts) == (16, 1)


def test_the_sweep_gives_lm_evals_own_scores_and_each_settings_own_loops(evaluate, tmp_path):
    samples, plot = tmp_path / "samples.jsonl", tmp_path / "plot.svg"
    result, found = evaluate("write,both,re*", "--max-loops", 1, "--samples", samples, "--plot", plot)
    assert [(line["task"], line["mean_loops"]) for line in found] == [
        (task, loops) for task in ("write", "both", "read") for loops in (1, 4)
    ]
    assert [line["accuracy"] for line in found[1::2]] == [2 / 3, 2 / 3, None]
    assert found[1]["interval"] == pytest.approx([0.2077, 0.9385], abs=1e-4)
    assert (found[0]["changed"], found[0]["became_wrong"]) == (3, 2)
    assert "exact_match" in result.out and "demo on both" in plot.read_text()
    assert json.loads(samples.read_text().splitlines()[0])["extracted"] == "245-30=215"

    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    options = {"tasks": list(KINDS), "task_manager": manager, "bootstrap_iters": 0, "device": "cpu"}
    theirs = lm_eval.simple_evaluate(
        "loopserve", "pretrained=demo,max_loops=1,max_num_seqs=2,kv_cache_memory_bytes=8000000", **options
    )
    assert theirs["config"]["mean_loops"] == 1
    for line, name in zip(found[::2], KINDS, strict=True):
        assert line["metrics"] == pytest.approx(
            {key: theirs["results"][name][key] for key in line["metrics"]}, rel=1e-3
        )


def test_flags_reach_the_task(evaluate, tmp_path):
    flags = "--limit", 2, "--num-fewshot", 1, "--max-tokens", 1, "--exit-threshold", 0.5, "--metric", "exact_match"
    result, found = evaluate("write", *flags, "--samples", tmp_path / "samples.jsonl")
    assert [(line["samples"], line["tokens"]) for line in found] == [(2, 2)] * 2
    prompts = [json.loads(line)["prompt"] for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert prompts[:2] == prompts[2:] and all(prompt.count("\n\n") == 1 for prompt in prompts)
    assert "No exit rule can change those" in result.err
    _, (line,) = evaluate("write", "--max-loops", 4, "--max-model-len", 20)
    assert line["truncated_contexts"] == 2


@pytest.mark.parametrize(
    ("names", "flags", "cause"),
    [
        ("wrote", (), "Did you mean write"),
        ("pick", ("--metric", "f1"), "Its metrics are acc, acc_norm"),
        ("write", ("--max-model-len", 8), "generates up to 12 tokens"),
        ("pick", ("--repetition-penalty", 2), "--repetition-penalty does not apply"),
        ("write", ("--top-p", 0.5), "Raise --temperature"),
        ("write", ("--include-path", "nowhere"), "is not a folder"),
    ],
)
def test_a_task_that_cannot_run_is_refused_before_anything_is_written(evaluate, names, flags, cause):
    result, found = evaluate(names, *flags, status=1)
    assert cause in result.err and found is None


def test_a_task_resumes_unless_its_data_has_changed(evaluate, tmp_path, monkeypatch):
    rows, add = [], Journal.add

    def counted(journal, row):
        add(journal, row)
        rows.append(row.row)
        if len(rows) == 4:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Journal, "add", counted)
    evaluate("write", "--exit-threshold", 0.5, status=130)
    write_tasks(tmp_path, SUMS[::-1])
    assert "have changed" in evaluate("write", "--exit-threshold", 0.5, "--resume", status=1)[0].err
    write_tasks(tmp_path, SUMS)
    _, found = evaluate("write", "--exit-threshold", 0.5, "--resume")
    assert sorted(rows[:-1]) == list(range(6)) and [line["accuracy"] for line in found] == [2 / 3] * 2
    assert evaluate("write", "--exit-threshold", 0.5, "--resume")[1] == found
    write_tasks(tmp_path, [document | {"a": "0"} for document in SUMS])
    assert "have changed" in evaluate("write", "--exit-threshold", 0.5, "--resume", status=1)[0].err


@pytest.mark.hub
def test_smollm2_answers_as_in_lm_evals_hf_model(make_llm, tmp_path):
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    manager = TaskManager(include_path=str(write_tasks(tmp_path, FACTS)), include_defaults=False)
    ours = LoopserveLM(make_llm(SMOL, max_model_len=64, kv_cache_memory_bytes=2**25))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL)  # AutoTokenizer drops the rule for digits in its file
    theirs = HFLM(SMOL, tokenizer=tokenizer, dtype="float32", device="cpu", max_length=63, batch_size=8)

    def responses(model, **options):
        results = lm_eval.simple_evaluate(
            model, task_manager=manager, bootstrap_iters=0, gen_kwargs={"max_gen_toks": 6}, **options
        )
        samples = (sample for of_task in results["samples"].values() for sample in of_task)
        flat = (each if isinstance(each, tuple) else [each] for sample in samples for (each,) in sample["resps"])
        return [value for each in flat for value in each]

    chat = {"apply_chat_template": True, "system_instruction": "Be brief.", "num_fewshot": 1, "limit": 1}
    for options, count in ({"tasks": list(KINDS)}, 12), ({"tasks": ["write", "pick"], **chat}, 5):
        expected = responses(theirs, **options)
        assert len(expected) == count and responses(ours, **options) == pytest.approx(expected, abs=1e-3)
    long = requests("loglikelihood_rolling", (" ".join(map(str, range(27))),))
    assert len(ours.tok_encode(long[0].args[0])) > 64
    assert ours.loglikelihood_rolling(long) == pytest.approx(theirs.loglikelihood_rolling(long), abs=1e-2)
