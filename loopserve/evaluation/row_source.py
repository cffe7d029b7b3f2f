"""Turns the rows of a batch file into a workload: questions with their answers, or texts to predict."""

import json
import math
import re
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from loopserve.batch.identity import json_digest
from loopserve.batch.job import Job, Task, is_scored
from loopserve.batch.messages import count, note
from loopserve.batch.prompt_rows import PromptEntry
from loopserve.batch.result_formats import carried_fields
from loopserve.batch.runner import check_settings
from loopserve.errors import ConfigError, EngineTooSmallError, InputError, InvalidRequestError
from loopserve.evaluation.answers import MODES, Matcher
from loopserve.evaluation.few_shot import bare_answer_words, example_stops, label_stops
from loopserve.evaluation.generation import context_length, refuse_unusable, reply_query
from loopserve.evaluation.ranges import Loops
from loopserve.evaluation.samples import Query, is_greedy, scoring_query
from loopserve.evaluation.settings import SWEPT, Setting
from loopserve.evaluation.sums import evaluation_sums
from loopserve.evaluation.workloads import Question, Questions, Record, Text, Texts, Workload
from loopserve.sampling_params import SamplingParams
from loopserve.settings import declared
from loopserve.settings.checks import Checker

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol
    from loopserve.llm import LLM

DEMO_SUMS = 200
_MOST_DEMO_SUMS = 100_000
_RECORD_FIELDS = {
    *("setting", "exit_rule", "exit_threshold", "max_loops", "prompt_index", "sample_index", "prompt", "messages"),
    *("answer", "text", "extracted", "correct", "changed", "mean_loops", "finish_reason", "error", "token_ids"),
    *("exit_depths", "tokens", "logprob", "perplexity", "likeliest_tokens", "grading_timed_out"),
    *Loops._fields,
}
_MAYBE_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_NO_VALUE = re.compile(r"nan|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)  # what pandas and spreadsheets write for one
_Item = TypeVar("_Item")


class RowSource:
    """The rows of a file or of the demo. Making one runs the checks that need no model.

    `column` names the answers, and is None for the perplexity of whole texts.
    """

    def __init__(self, job: Job, column: str | None, match: str, pattern: str | None, perplexity: bool) -> None:
        if column is None and job.chat:
            raise InputError("--perplexity with --chat or --system needs --answer-column")
        self._matcher = _choose_matcher("exact" if perplexity else match, pattern)
        self._job = replace(job, entries=_check_answers(job.entries, column, self._matcher)) if column else job
        self._column, self._pattern, self._perplexity = column, pattern, perplexity
        self._job.check_rows()
        if self._matcher.mode == "auto":
            _note_doubtful_answers(self._job.entries, self._matcher)

    def identity(self) -> dict[str, Any]:
        return {
            "the answers": json_digest([[entry.answer for entry in self._job.entries]]),
            "--match": self._matcher.mode,
            "--pattern": self._pattern,
            "--perplexity": self._perplexity,
        }

    def workloads(self, llm: "LLM", deepest: Setting) -> Sequence[Workload]:
        """Checks each row at the setting that needs the most memory."""
        job = replace(self._job, params=replace(self._job.params, max_loops=deepest.max_loops))
        if self._perplexity or self._column is None:
            return [_texts(llm.engine, job, deepest, self._column is not None)]
        return [_questions(llm.engine, job, deepest, self._column, self._matcher)]


def demo_entries(limit: int) -> list[PromptEntry]:
    Checker(InputError).integer("--limit", limit, 1, _MOST_DEMO_SUMS)
    sums = enumerate(evaluation_sums(limit), 1)
    return [PromptEntry(f"sum {number}", prompt, answer=answer) for number, (prompt, answer) in sums]


def _choose_matcher(mode: str, pattern: str | None) -> Matcher:
    mode = Checker(InputError).choice("--match", mode.lower(), MODES)
    if pattern is not None:
        if mode not in ("auto", "pattern"):
            raise InputError(f"--pattern cannot go with --match {mode}")
        if not pattern:
            raise InputError("--pattern is empty")
        try:
            return Matcher("pattern", re.compile(pattern))
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"--pattern is not a regular expression: {error}") from error
    if mode == "pattern":
        raise InputError("--match pattern needs --pattern")
    return Matcher(mode)


def _note_doubtful_answers(entries: Sequence[PromptEntry], matcher: Matcher) -> None:
    """Points out likely mistakes in a file of numbers. No grade depends on this."""
    answers = [(entry, answer) for entry in entries if entry.error is None for answer in _answers(entry) or ()]
    others = [(entry, answer) for entry, answer in answers if matcher.mode_for(answer) == "exact"]
    if 0 < 2 * len(others) <= len(answers):
        (entry, answer), more = others[0], f", like {count(len(others) - 1, 'other')}" if others[1:] else ""
        note(f"{entry.origin}: {reprlib.repr(answer)} is not a number, so it is compared exactly{more}. See --match.")
    pointed = [(entry, answer) for entry, answer in answers if re.fullmatch(r"\s*-?\d+\.\d+\s*", answer)]
    if pointed and all(_MAYBE_GROUPED.fullmatch(answer.strip()) for _, answer in pointed):
        entry, answer = pointed[0]
        note(f"{entry.origin}: {answer} is read with a decimal point. If that marks thousands, take it out.")


def _check_answers(entries: Sequence[PromptEntry], column: str, matcher: Matcher) -> list[PromptEntry]:
    """Marks the rows without a usable answer as bad."""
    checked = []
    for entry in entries:
        try:
            if entry.error is None:
                _expected(entry, column, matcher)
        except (InputError, InvalidRequestError) as error:
            entry = replace(entry, error=str(error))
        checked.append(entry)
    return checked


def _questions(engine: "EngineProtocol", job: Job, deepest: Setting, column: str, matcher: Matcher) -> Questions:
    def question(task: Task) -> Question:
        if is_scored(task.prompt):
            raise InputError("the row gives its own completion, which only --perplexity can score")
        refuse_identical_samples(task.params)
        query = _reply_query(engine, task.prompt, task.params)
        engine.check_request(query.prompt, deepest.apply(query.params))
        return Question(query, matcher, _expected(task.entry, column, matcher), _record(task))

    check_settings(engine, job.params)
    return Questions(_each_row(job, engine, question))


def refuse_identical_samples(params: SamplingParams) -> None:
    if params.n > 1 and is_greedy(params):
        raise InputError(
            f"-n {params.n} would count one answer {params.n} times, since greedy decoding always gives the same. "
            "Raise --temperature, or leave out -n"
        )


def _reply_query(engine: "EngineProtocol", prompt: Any, params: SamplingParams) -> Query:
    """Reads the prompt as the model gets it, after the chat template."""
    if engine.tokenizer is None:
        return Query(prompt, params)
    text = prompt
    if not isinstance(prompt, str):
        prepared = engine.prepare_request("", prompt, params).report()
        if "prompt_token_ids" in prompt or prepared.prompt is None:
            text = engine.tokenizer.decode(prepared.prompt_token_ids)
        else:
            text = prepared.prompt
        if "messages" in prompt:
            content = prompt["messages"][-1].get("content")
            stops = label_stops(content if isinstance(content, str) else "") + label_stops(text)
            return reply_query(engine, prompt, params, text, stops)
    return reply_query(engine, prompt, params, text, example_stops(text), bare_words=bare_answer_words(text))


def _texts(engine: "EngineProtocol", job: Job, deepest: Setting, answers_only: bool) -> Texts:
    """A text that is longer than the context is scored in windows, each from the last token of the one before."""

    def encode(text: str) -> list[int]:
        if engine.tokenizer is None:
            raise InputError("the model has no tokenizer, so it can only score prompt_token_ids")
        return engine.tokenizer.encode(text)

    def text(task: Task) -> Text:
        drawing = (name for name in declared(SamplingParams) if name != "exit_delay")
        if unused := [name for name in drawing if getattr(task.params, name) != getattr(job.params, name)]:
            raise InputError(f"the row's {unused[0]} does not apply to --perplexity")
        parts: list[tuple[Any, str | list[int]]]
        if answers_only:
            answer, *others = _answers(task.entry) or [""]
            if others:
                raise InputError("--perplexity takes one answer for each row")
            parts = [(task.prompt, answer)]
        elif task.entry.messages is not None:
            raise InputError("the perplexity of a chat needs --answer-column")
        else:
            ids, step = task.entry.token_ids or encode(task.entry.text or ""), context_length(engine) - 1
            parts = [({"prompt_token_ids": [ids[at]]}, ids[at + 1 :][:step]) for at in range(0, len(ids) - 1, step)]
        if not parts:
            raise InputError("there is no token to predict: a text needs at least two")
        windows = [scoring_query(prompt, completion, task.params) for prompt, completion in parts]
        for window in windows:
            engine.check_request(window.prompt, deepest.apply(window.params))
        return Text(windows, _record(task))

    return Texts(_each_row(job, None, text))  # a whole text may be longer than a prompt can be


def _each_row(job: Job, engine: "EngineProtocol | None", convert: Callable[[Task], _Item]) -> list[_Item]:
    def checked(index: int, entry: PromptEntry) -> _Item:
        try:
            task = job.task(index, entry, engine)
            if swept := [name for name in SWEPT if getattr(task.params, name) != getattr(job.params, name)]:
                raise InputError(f"the sweep sets the loops, so a row cannot have its own {swept[0]}")
            refuse_unusable(task.params)
            return convert(task)
        except EngineTooSmallError as error:
            # With more memory the row would run, so skipping it would make the score depend on the memory.
            raise ConfigError(f"{entry.origin}: {error}. A lower --max-model-len also needs less memory") from error

    return job.convert_rows(checked)[0]


def _answers(entry: PromptEntry) -> list[str] | None:
    """A JSON list holds alternatives. None if there is an object among them."""
    values = entry.answer if isinstance(entry.answer, list) else [entry.answer]
    if any(isinstance(value, dict | list) for value in values):
        return None
    given = (value for value in values if value is not None and not (isinstance(value, float) and math.isnan(value)))
    spelt = (value if isinstance(value, str) else json.dumps(value) for value in given)
    return [answer for answer in spelt if answer.strip()]


def _expected(entry: PromptEntry, column: str, matcher: Matcher) -> list[str]:
    if (answers := _answers(entry)) is None:
        raise InputError(f"{column} must be text, a number or a list of those, got {reprlib.repr(entry.answer)}")
    if not answers:
        raise InputError(f"{column} is missing or empty")
    if matcher.mode == "auto" and _NO_VALUE.fullmatch(answers[0].strip()):
        raise InputError(f"{column} is {answers[0]!r}, which stands for a missing number")
    for answer in answers:
        matcher.check(answer)
    return answers


def _record(task: Task) -> Record:
    entry = task.entry
    record = {"prompt_index": task.index, **carried_fields(entry, _RECORD_FIELDS), "prompt": entry.text}
    if entry.messages is not None:
        record["messages"] = entry.messages
    return record if entry.answer is None else record | {"answer": entry.answer}
