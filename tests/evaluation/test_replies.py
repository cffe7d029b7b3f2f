"""Where a reply ends: after its thought, at the end of its turn, and before the next example."""

from types import SimpleNamespace

import pytest

from loopserve import SamplingParams
from loopserve.evaluation.endings import Ending, opens_thought
from loopserve.evaluation.few_shot import bare_answer_words, example_stops, label_stops
from loopserve.evaluation.generation import generate, reply_query, run_queries
from loopserve.evaluation.samples import Query, Sample
from loopserve.text.markers import END, MODEL, TEXT, THOUGHT, TURN_END
from tests.families import write_family
from tests.tool_samples import BLOCK_TAGS, BLOCK_TEMPLATE, with_tags


@pytest.mark.parametrize(
    ("prompt", "answer", "more"),
    [
        ("Q: 2+2?\nA: 4\nQ: 3+4?\nA:", " 3 and 4\nmake 7", "\nQ: 1+1?\nA: 2"),
        ("Question: a\nAnswer: b\n#### 1\n\nQuestion: c\nAnswer:", " d\n\ne\n#### 2\n", "\nQuestion: f"),
        ("Q: a\nA: b\nQ: c\nA:", " it is d\n", "\nQuestion: e"),
        ("In: a\nOut: yes\nIn: c\nOut:", " no", "\nOut: yes\nOut: yes"),
        ("In: a\nOut: 4\nIn: c\nOut:", " Working:\n3+4\nis 7", "\nIn: d"),
        ("Text: a\nQuestion: b\nText: c\n", "Question: d", "\nText: e"),
        ("Q: a\nA: Think. b\n\nQ: c\nA: Think.", " d\n", "\nQ: e"),
        ("Q: a\nA: b\nQ: c\n", "A: d", "\nQ: e"),
        ("Q: a\r\nA: b\r\nQ: c\r\nA:", " d\r", "\nQ: e"),
        ("Problem 1: a\nSolution: b\nProblem 2: c\nSolution:", " it is d\nProblem solved", "\nProblem 3: e"),
        ("Problem 1: 2+2=4\nProblem 2: 3+3=", "6", "\nProblem 3: 1+1=2"),
        ("Problem:\na\n\nSolution:\nb\n\nProblem:\nc\n\nSolution:", "\nd\n", "\nProblem:\ne"),
        ("### Task 1\na\n### Reply\nb\n### Task 2\nc\n### Reply\n", "d", "\n### Task 3\ne"),
        ("**Q:** a\n**A:** b\n**Q:** c\n**A:**", " d", "\n**Q:** e"),
        ("问题\uff1a甲\n答案\uff1a乙\n问题\uff1a丙\n答案\uff1a", "丁", "\n问题\uff1a戊"),
        ("Q: a\nWhy: b\nResult: 1\nQ: c\nWhy:", " d\nResult: 2", "\nQ: e"),
        ("Q: a\nA: b\nStep 1: c\nStep 2: d\nQ: e\nA:", " f\nStep 1: g", "\nQ: h"),
        ("End like this.\nAnswer: N\n\nQ: a\nAnswer: 1\nQ: b\nAnswer:", " 2", "\nQ: c"),
        ("Question: a\nA. x\nB. y\nAnswer: B\n\nQuestion: b\nA. x\nB. y\nAnswer:", " A", "\n\nQuestion: c"),
        ("Question: a\nAnswer:", " b\nc", "\nQuestion: d"),
        ("What is 2+2?\nAnswer: 4\nWhat is 3+3?\nAnswer:", " 6", "\nWhat is 1+1?\nAnswer: 2"),
        ("Add 2 and 2.\nAnswer: 2+2\nis 4\n\nAdd 3 and 3.\nAnswer:", " 3+3\nis 6", "\n\nAdd 1 and 1."),
        ("Add.\n2+2=4\n\n5+5=", "10", "\n\n6+6=12"),
        ("1. 2 + 2 = 4\n2. 5 + 5 = ", "10", "\n3. 6 + 6 = 12"),
        ("cat -> chat\ndog ->", " chien", "\nowl -> hibou"),
        ("cat: chat\nowl: hibou\ndog:", " chien", "\nhen: poule"),
        ("What is 2+2? 4\nWhat is 3+3?", " 6", "\nWhat is 1+1? 2"),
        ("The capital of Peru is Lima.\nThe capital of Italy is", " Rome.", "\nThe capital of"),
        ("Q: 2+2 A: 4 Q: 3+3 A:", " 6", " Q: 1+1 A: 2"),
        ("2+2=4, 5+5=", "10", ", 6+6=12"),
        ("Q. a\nA. b\nQ. c\nA.", " it is d", "\nQ. e"),
        ("[Q] a\n[A] b\n[Q] c\n[A]", " it is d", "\n[Q] e"),
        ("<q>a</q>\n<a>b</a>\n<q>c</q>\n<a>", "d</a>", "\n<q>e</q>"),
        (">>> 2+2\n4\n>>> 3+3\n", "6", "\n>>> 1+1"),
        ("Q: a\nA: b\n---\nQ: c\nA:", " d", "\n---\nQ: e"),
        ("Example 1\nQ: a\nA: b\n\nExample 2\nQ: c\nA:", " it is d\n", "\nExample 3\nQ: e"),
        ("Q: a\nA: b\nQ: Tom has 3.\nHe gets 3.\nHow many?\n", "A: 6", "\nQ: e"),
        ("Q: a\nA: Think step by step.", " b\nc", "\nQ: d"),
        ("Q: a\nA: 4\nQ: b\nA:", " Sure!\nIt is 6", "\nQ: c"),
        ("Q: 2+2 A: 4\nQ: 3+3 A:", " 6", "\nQ: 1+1 A: 2"),
        ("What is 2+2?\n4\nWhat is 3+3?\n", "6", "\nWhat is 1+1?\n2"),
        ("Add 2, 2.\n#### 4\n\nAdd 1, 2.\n#### 3\n\nAdd 3, 3.\n", "3+3\n#### 6", "\n\nAdd 1, 1."),
        ("Add 2, 2.\nThe sum is 4.\n\nAdd 3, 3.\nThe sum is", " 6.", "\n\nAdd 1, 1."),
        ("Why?\nA. x\nB. y\nAnswer: B\n\nHow?\nA. x\nB. y\nAnswer:", " A", "\n\nWho?\nA. x"),
        ("2 plus 2 is 4.\n3 plus 3 is", " 6.", "\n1 plus 1 is 2."),
        ('{"q": "2+2", "a": 4}\n{"q": "3+3", "a":', " 6}", '\n{"q": "1+1", "a": 2}'),
        ("2+2\t4\n3+3\t", "6", "\n1+1\t2"),
        # These prompts have no examples, so nothing is cut.
        ("Tom has 3. He eats one.\nTom has 2 more. Find the total.", "First 2.\nTom has 4.\n\nSo 4", ""),
        ("Step 1: add 3 and 4\nStep 2:", " double it\nStep 3: so 14", ""),
        ("Ann: I have 3\nBob: I have 4\nAnn: and 1 more\nHow many?", "Count.\nAnn: 4\nBob: 4\nSo 8", ""),
        ("Context: 5 pears\nQuestion: How many?\nAnswer:", " Count.\nThere are 5", ""),
        ("96+149-30=", "245-30\n=215", ""),
        ("Apples: 3\nPears: 4\nTotal:", "\nApples: 3\nPears: 4\nSo 7", ""),
        ("Day 1: 5 km\nDay 2: 7 km\nDay 3: as day 2. How far in all?", "\nDay 1: 5\nDay 2: 7\nSo 19", ""),
        ("Who is taller?\nOption 1: Ann\nOption 2: Bob\nAnswer:", "\nOption 2", ""),
        ("Tom has 3.\nAnn has 4.\n\nHow many in all?\n", "Add them.\n\nSo 7", ""),
    ],
)
def test_a_reply_ends_where_the_next_example_starts(prompt, answer, more):
    ending = Ending(tuple(example_stops(prompt)), bare_words=bare_answer_words(prompt))
    assert ending.trim(answer + more, ()) == (answer, bool(more))


def test_a_chat_stops_only_at_a_label_that_has_started_several_examples():
    assert "\nIn:" in label_stops("In: a\nOut: b\nIn: c\nOut:")
    assert label_stops("Question: a\nAnswer:") == label_stops("2+2=4\n5+5=") == []


def test_a_thought_may_open_in_the_prompt_or_the_reply_but_not_in_a_mention():
    prompts = ["<think>", "<think>\nFirst,", "<think>\n\n</think>\n\n", "Start with <think>\n1+1="]
    assert list(map(opens_thought, prompts)) == [True, True, False, False]
    replies = ["\n<think>a</think>\nb", "a</think> b", "<think>a", "<think> is a tag</think>", "the <think> tag"]
    assert [Ending().answer(reply, ()) for reply in replies] == ["b", "b", None, "", "the <think> tag"]


@pytest.mark.parametrize(("opens", "stop", "answer"), [("425", "-", "685"), ("425", "=", "685-5"), ("5=", "-", "685")])
def test_a_stop_string_ends_the_answer_and_not_the_thought(make_llm, monkeypatch, opens, stop, answer):
    """The demo writes 425+260-5=685-5=680. Parts of that stand in for the tags, and the prompt ends in `5=`."""
    for module in ("text.reasoning", "evaluation.endings"):
        monkeypatch.setattr(f"loopserve.{module}.OPEN", opens)
        monkeypatch.setattr(f"loopserve.{module}.CLOSE", "0-5=")
    llm, prompt = make_llm(), "512-87+260-5="
    query = reply_query(llm.engine, prompt, SamplingParams(temperature=0, max_tokens=None, stop=stop), prompt, ())
    sample = Sample.of(generate(llm, [query])[0].outputs[0], query)
    assert (query.ending.answer(sample.text, sample.token_ids), sample.finish_reason) == (answer, "stop")


@pytest.mark.parametrize(("reply", "runs"), [(" 7", 1), (" Add them.\nSo 7", 2)])
def test_generation_stops_after_a_bare_answer_and_goes_on_after_any_other_line(reply, runs):
    def launch(prompts, params):
        text, stop = Ending(tuple(params[0].stop)).trim(f"{reply}\nQ: 1+1", ())[0], min(params[0].stop)
        sample = SimpleNamespace(text=text, token_ids=[], finish_reason="stop", stop_reason=stop)
        return [(0, SimpleNamespace(finished=True, outputs=[sample]))]

    *early, (_, output, is_result) = run_queries([Query("", SamplingParams(), Ending(("\nQ:",), bare_words=1))], launch)
    assert (len(early) + 1, output.outputs[0].text, is_result) == (runs, reply, True)


def test_generation_itself_stops_at_the_next_example_and_at_the_end_of_the_turn(make_llm, monkeypatch):
    llm, prompt, params = make_llm(), "96+149-30=", SamplingParams(temperature=0, max_tokens=None)
    queries = [reply_query(llm.engine, prompt, params, prompt, ["="])]
    monkeypatch.setattr(llm.engine.tokenizer, "end_of_turn_ids", frozenset(b"-"))
    queries.append(reply_query(llm.engine, prompt, params, prompt, ()))
    assert [bytes(output.outputs[0].token_ids) for output in generate(llm, queries)] == [b"245-30=", b"245-"]


@pytest.mark.parametrize(
    ("blocks", "settings", "answer", "runs"),
    [
        ([(THOUGHT, "1"), (THOUGHT, "2"), (TEXT, "3")], {}, "3", 1),
        ([(THOUGHT, "1"), (TEXT, "é2"), (THOUGHT, "3"), (TEXT, "4"), (THOUGHT, "5")], {}, "é24", 1),
        ([(THOUGHT, "1</think>2"), (TEXT, "3")], {}, "3", 1),
        ([(TEXT, "1</think>2")], {}, "1</think>2", 1),
        ([(THOUGHT, "1"), (THOUGHT, "2")], {}, "", 1),
        ([(THOUGHT, "1"), (TEXT, "2;3"), (THOUGHT, "4")], {"stop": ";"}, "2", 1),
        ([(TEXT, "1"), (THOUGHT, "2;"), (TEXT, "3;4")], {"stop": ";"}, "13", 2),
        ([(TEXT, "1"), (THOUGHT, "2"), (TEXT, "3>4")], {"stop": ">", "include_stop_str_in_output": True}, "13>", 2),
        ([(TEXT, "1;"), (THOUGHT, "2"), (TEXT, ";3")], {"stop": ";;"}, "1", 1),
        ([(THOUGHT, "1"), (TEXT, "2</think>3")], {"structured_outputs": {"regex": "2.*3"}}, "2</think>3", 1),
    ],
)
def test_the_answer_of_a_reply_in_blocks_is_its_text_blocks(make_llm, tmp_path, blocks, settings, answer, runs):
    engine = make_llm(with_tags(write_family("inkling", tmp_path), BLOCK_TAGS, BLOCK_TEMPLATE)).engine
    reply = "".join(f"{MODEL}{kind}{text}{END}" for kind, text in blocks) + TURN_END

    def launch(prompts, params):
        request = engine.prepare_request("", prompts[0], params[0])
        (sample,), tokens = request.samples, iter(engine.tokenizer.encode(reply, add_special_tokens=False))
        while not sample.finish_reason:
            sample.append(next(tokens), 1, 0.0, 0, None)
        return [(0, request.report())]

    prompt = {"messages": [{"role": "user", "content": "Hi"}]}
    query = reply_query(engine, prompt, SamplingParams(max_tokens=None, **settings), "", ())
    outputs = [output for _, output, _ in run_queries([query], launch)]
    sample = Sample.of(outputs[-1].outputs[0], query)
    assert (query.ending.answer(sample.text, sample.token_ids), len(outputs)) == (answer, runs)
