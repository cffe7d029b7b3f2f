"""`loopserve generate` on the screen."""

import re
import subprocess
import sys
from dataclasses import fields

import pytest
from rich.console import Console
from rich.text import Text

from loopserve import SamplingParams, __version__
from loopserve.cli.answer_view import colour
from loopserve.cli.options import EngineFlags, SamplingFlags

SUM, WORKING = "96+149-30=", "245-30=215"


def depths_shown(out: str) -> list[list[int]]:
    return [[int(word) for word in line.split()] for line in re.findall(r"^loops: (.*)$", out, re.MULTILINE)]


def test_the_demo_gets_its_sums_right(run):
    status, out, err = run("generate")
    assert (status, err) == (0, "")
    answers = re.findall(r"^> (.*)=\n(.*)$", out, re.MULTILINE)
    assert len(answers) == len(depths_shown(out)) == 4
    for question, answer in answers:
        assert int(answer.rpartition("=")[2]) == sum(map(int, re.findall(r"[+-]?\d+", question)))
    assert WORKING in out.splitlines()
    assert "\x1b" not in out


def test_the_demo_takes_sums_as_people_type_them(run):
    out = run("generate", "2 + 2 =", "2+2", "What is 96 + 149 - 30?").out
    assert re.findall(r"^> .*\n(.*)$", out, re.MULTILINE) == ["4", "4", WORKING]


def test_the_figures_leave_out_the_prompts_depth(run):
    out = run("generate", SUM, "--exit-trace", "4,2,3,1", "--max-tokens", 4, "--ignore-eos").out
    assert depths_shown(out) == [[4, 2, 3, 1]]
    assert re.search(r"4 tokens in .* tokens/s\nmean loops 2.00 of 4\nKV saved 50% on generated tokens", out)
    assert "cut off by --max-tokens after 4 tokens" in out


def test_the_saving_is_counted_against_max_loops(run):
    out = run("generate", SUM, "--max-loops", 3, "--exit-threshold", 1).out
    assert "mean loops 3.00 of 3\nKV saved 0%" in out


def test_the_copy_layout_claims_no_saving(run):
    assert "KV saved 0%: --kv-layout copy" in run("generate", SUM, "--kv-layout", "copy").out


def test_text_held_back_for_a_stop_string_keeps_its_tokens_colour(run, monkeypatch):
    (depths,) = depths_shown(run("generate", SUM).out)
    monkeypatch.setenv("FORCE_COLOR", "1")
    out = run("generate", SUM, "--stop", "245-30=9").out
    assert "Loops behind each token" in out
    assert not depths_shown(out)
    (line,) = [line for line in Text.from_ansi(out).split() if line.plain == WORKING]
    console = Console()
    shown = [line.get_style_at_offset(console, at).color.number for at in range(len(WORKING))]
    assert shown == [console.get_style(colour(depth, 4)).color.number for depth in depths[:-1]]
    assert len(set(shown)) > 1


def test_no_color_shows_the_loops_as_numbers(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("NO_COLOR", "1")
    out = run("generate", SUM).out
    assert "\x1b" not in out
    assert f"{WORKING}\nloops: 4 " in out


def test_markup_and_escape_codes_are_shown_as_text(run):
    out = run("generate", "[/bold]:smile:\x1b[2J\x9b\r", "--max-tokens", 1).out
    assert r"> [/bold]:smile:\x1b[2J\x9b\x0d" in out.splitlines()


def test_samples_and_scores_are_all_shown(run):
    out = run("generate", "12 + 34", "--chat", "--n", 2, "--logprobs", 2, "--prompt-logprobs", 0).out
    assert re.findall(r"sample (\d) of 2\n(.*)", out) == [("1", "46"), ("2", "46")]
    assert len(re.findall(r"^  '4' +-?0\.\d+  '4' -?0\.\d+  '.+' -\d+\.\d+$", out, re.MULTILINE)) == 2
    assert re.findall(r"'(.)'", out.partition("prompt token")[2]) == list("2+34=")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SUM, ""], "prompt 2: the prompt is empty"),
        ([SUM, "1" * 99, "--max-model-len", 64, "--max-tokens", 8], "prompt 2: "),
        (["\udcff"], "prompt 1: "),
        (["--temperature", "nan"], "temperature must be"),
        (["--max-loops", 9], "error: max_loops"),
        (["--exit-trace", "4,,2"], "--exit-trace must be"),
        (["--logit-bias", "55"], "--logit-bias must be"),
        (["--logit-bias", "9999=1"], "logit_bias must be"),
        (["--hf-overrides", "[1]"], "--hf-overrides must be"),
        (["--kv-cache-memory-bytes", "lots"], "--kv-cache-memory-bytes must be"),
        (["--exit-rule", "kl"], "exit_threshold"),
        (["--encoding", "cp1252"], "--encoding needs --input"),
        (["--dtype", "int3"], "dtype must be"),
        (["--model", "./no/such/folder"], "no/such/folder"),
        ([SUM, "--input", "sums.txt"], "not both"),
    ],
)
def test_bad_input_gets_one_message_and_no_work(run, arguments, message):
    status, out, err = run("generate", *arguments)
    assert (status, out) == (1, "")
    assert message in err
    assert len(err.splitlines()) == 1


def test_flags_that_greedy_decoding_cannot_use_are_pointed_out(run):
    for flags, wanted in [([], 1), (["--temperature", 0], 0)]:
        status, _, err = run("generate", SUM, "--top-k", 5, "--seed", 1, *flags)
        assert (status, "Raise --temperature to use --top-k, --seed" in err) == (wanted, True)


def test_a_seed_repeats_a_sampled_answer(run):
    runs = [run("generate", SUM, "--temperature", 9, "--max-tokens", 8, "--seed", seed) for seed in (1, 1, 2)]
    first, again, other = (result.out.partition("loops:")[0] for result in runs)
    assert first == again != other
    assert not runs[0].err


def test_biases_and_penalties_change_the_answer(run):
    biases = "--logit-bias", f"{ord('7')}=100", "--logit-bias", f"{ord('8')}=70"
    assert "\n77\n" in run("generate", SUM, "--max-tokens", 2, *biases).out
    assert "\n78\n" in run("generate", SUM, "--max-tokens", 2, *biases, "--repetition-penalty", 100).out


def test_every_sampling_setting_is_a_flag():
    python_only = {"loop_hidden_states"}
    constraints = {"json_schema", "json_object", "regex", "choice", "grammar"}  # these make `structured_outputs`
    names = {item.name for item in fields(SamplingParams)} - python_only - {"structured_outputs"}
    assert set(SamplingFlags.parameters({})) == names | constraints


def test_only_the_flags_that_were_set_reach_the_engine():
    flags = EngineFlags(kv_cache_memory_bytes="1.5KiB", enable_prefix_caching=False, hf_overrides='{"a": 1}')
    assert flags.arguments() == {
        "kv_cache_memory_bytes": 1536,
        "enable_prefix_caching": False,
        "hf_overrides": {"a": 1},
    }


def test_the_version_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "loopserve", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"loopserve {__version__}\n"
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_a_closed_pipe_is_quiet():
    command = [sys.executable, "-m", "loopserve", "generate", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("command", ["generate", "chat", "eval", "serve"])
def test_help_lists_each_flag_under_a_topic(run, command):
    sections = dict(section.split(":\n", 1) for section in run(command, "--help").out.split("\n\n") if ":\n" in section)
    assert "--loop-layers" in sections["Sweep" if command == "eval" else "Loops"]
    assert "--num-loops" in sections["Loops"] and "--max-num-seqs" in sections["Memory and speed"]
    assert re.findall(r"--[a-z-]+", sections["Options"]) == ["--log-level", "--help"]


def test_notes_are_shown_once_at_any_log_level(run, caplog):
    err = run("generate", "--seed", 1, "--log-level", "error", "1+1=").err
    assert err == "Temperature 0 always takes the likeliest token. Raise --temperature to use --seed.\n"
    assert not caplog.records
