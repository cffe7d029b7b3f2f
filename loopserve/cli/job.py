"""Runs a list of prompts through the engine, with a bounded number submitted at once."""

import os
import reprlib
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loopserve.cli.interrupts import Interrupt
from loopserve.cli.openai_batch import OpenAIRow
from loopserve.cli.prompt_rows import PromptEntry, refuse_bad_rows
from loopserve.cli.row_settings import CHAT_OPTIONS, PROMPT_OPTIONS
from loopserve.cli.terminal import InputError
from loopserve.errors import InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

_NOT_SAMPLING = {"model", "system", *CHAT_OPTIONS, *PROMPT_OPTIONS}


def user_turn(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def check_settings(engine: "EngineProtocol", params: SamplingParams) -> None:
    """Refuses settings that no prompt could run with, so that the message does not blame a prompt."""
    engine.check_request({"prompt_token_ids": [0]}, params)


def run_prompts(
    engine: "EngineProtocol",
    prompts: Sequence[Any],
    params: SamplingParams | Sequence[SamplingParams],
    interrupt: Interrupt,
    replicas: int = 1,
) -> Generator[tuple[int, RequestOutput], None, None]:
    """Each output as it comes, with its prompt's index. What is unfinished at the end is aborted."""
    each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    # Submit twice as many samples as can run, so that a freed slot always finds a request waiting.
    max_samples = replicas * 2 * engine.info.capacity.slots
    submitted = samples = 0
    running: dict[str, int] = {}
    try:
        while not interrupt:
            while submitted < len(prompts) and (
                len(running) < 2 * replicas or samples + each[submitted].n <= max_samples
            ):
                engine.add_request(str(submitted), prompts[submitted], each[submitted])
                running[str(submitted)] = submitted
                samples += each[submitted].n
                submitted += 1
            if not running:
                return
            for output in engine.step():
                index = running.pop(output.request_id) if output.finished else running[output.request_id]
                samples -= each[index].n if output.finished else 0
                yield index, output
    except KeyboardInterrupt:
        running.clear()  # a step was cut in half, so the engine can only be closed
        raise
    finally:
        for request_id in running:
            engine.abort_request(request_id)


@dataclass(frozen=True, slots=True)
class Task:
    """A row that has passed its checks, as the engine takes it."""

    index: int
    """The row's place in the input, bad rows included."""
    entry: PromptEntry
    prompt: Any
    params: SamplingParams
    openai: OpenAIRow | None = None

    @property
    def is_scored(self) -> bool:
        """Whether the answer's tokens are given, and not drawn."""
        return isinstance(self.prompt, dict) and "completion" in self.prompt


@dataclass(frozen=True)
class Job:
    """What `generate` was asked to do."""

    entries: Sequence[PromptEntry]
    params: SamplingParams
    chat: bool
    replicas: int = 1
    system: str | None = None
    skip_bad_rows: bool = False
    allow_control_tokens: bool = False
    model_names: Sequence[str] = ()
    """The names by which a row may ask for the model. The first is that of --model."""

    def check_rows(self) -> None:
        """Refuses what can be refused without the model."""
        if not self.skip_bad_rows:
            refuse_bad_rows(list(self._tasks(None)[1].values()))

    def check(self, engine: "EngineProtocol | None") -> tuple[list[Task], dict[int, PromptEntry]]:
        """The rows to run, and by index those to skip. Without an engine, nothing is checked against the model."""
        if engine is not None:
            check_settings(engine, self.params)
        tasks, bad = self._tasks(engine)
        if not self.skip_bad_rows:
            refuse_bad_rows(list(bad.values()))
        return tasks, bad

    def run(
        self, engine: "EngineProtocol", tasks: Sequence[Task], interrupt: Interrupt
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        prompts, params = [task.prompt for task in tasks], [task.params for task in tasks]
        return run_prompts(engine, prompts, params, interrupt, self.replicas)

    def _tasks(self, engine: "EngineProtocol | None") -> tuple[list[Task], dict[int, PromptEntry]]:
        tasks, bad = [], {}
        for index, entry in enumerate(self.entries):
            try:
                tasks.append(self._task(index, entry, engine))
            except (InputError, InvalidRequestError) as error:
                bad[index] = replace(entry, error=str(error))
        return tasks, bad

    def _task(self, index: int, entry: PromptEntry, engine: "EngineProtocol | None") -> Task:
        if entry.error is not None:
            raise InputError(entry.error)
        self._check_model((entry.body or entry.settings).get("model"))
        if entry.body is not None:
            row = OpenAIRow(entry.body, self.params, engine)
            task = Task(index, entry, self._as_chat(row.prompt, {}), row.params, row)
        elif entry.prompt:
            sampling = {name: value for name, value in entry.settings.items() if name not in _NOT_SAMPLING}
            params = replace(self.params, **sampling) if sampling else self.params
            task = Task(index, entry, self._as_chat(entry.prompt, entry.settings), params)
        else:
            raise InputError("the prompt is empty")
        if task.params.loop_hidden_states:
            raise InputError("loop_hidden_states is for Python only: results have no place for hidden states")
        options = {name: entry.settings[name] for name in PROMPT_OPTIONS if name in entry.settings}
        if entry.completion is not None and not task.is_scored:
            options["completion"] = entry.completion
        if options:
            fields = {"prompt": task.prompt} if isinstance(task.prompt, str) else task.prompt
            task = replace(task, prompt={**fields, **options})
        if task.openai and "messages" in task.prompt and not task.openai.is_chat:
            raise InputError("--chat and --system do not apply to a request for /v1/completions")
        is_chat = isinstance(task.prompt, dict) and "messages" in task.prompt
        if self.allow_control_tokens and is_chat and (entry.body or entry.settings).get("allow_control_tokens") is None:
            task = replace(task, prompt={**task.prompt, "allow_control_tokens": True})
        if engine is not None:
            if engine.tokenizer is None and (isinstance(task.prompt, str) or "prompt_token_ids" not in task.prompt):
                raise InputError(
                    "the model has no tokenizer. "
                    'Give --input a JSON Lines file with lines such as {"prompt_token_ids": [3, 4, 5]}'
                )
            engine.check_request(task.prompt, task.params)
        return task

    def _check_model(self, name: object) -> None:
        """A folder may be spelt in another way than --model spells it."""
        if name in (None, "") or name in self.model_names:
            return
        if not isinstance(name, str) or "\0" in name or _real_path(name) not in map(_real_path, self.model_names):
            running = f", and {self.model_names[0]!r} is running" if self.model_names else ""
            raise InputError(
                f"the row asks for the model {reprlib.repr(name)}{running}. "
                "Choose it with --model, or let this model answer to that name with --served-model-name"
            )

    def _as_chat(self, prompt: Any, settings: Mapping[str, Any]) -> Any:
        """Applies --chat, --system and the row's chat `settings`. A conversation keeps its system message."""
        if not isinstance(row_system := settings.get("system", ""), str):
            raise InputError(f"system must be a string, got {reprlib.repr(row_system)}")
        system = row_system or self.system
        options = {name: settings[name] for name in CHAT_OPTIONS if settings.get(name, []) != []}
        if not self.chat and system is None and not options:
            return prompt
        fields: Mapping[str, Any] = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if "messages" not in fields:
            cause = "--chat" if self.chat else "system" if row_system else None if system is None else "--system"
            if cause is None:
                raise InputError(f"{min(options)} needs messages, or a prompt as text with --chat")
            if "prompt_token_ids" in fields:
                raise InputError(f"{cause} needs a prompt as text, not as prompt_token_ids")
            fields = {"messages": [user_turn(fields["prompt"])]}
        messages = fields["messages"]
        if messages[0].get("role") in ("system", "developer"):
            if row_system and row_system != messages[0].get("content"):
                raise InputError("the row has two system messages: one in system, and another in messages")
        elif system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        return {**fields, **options, "messages": messages}


def _real_path(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))
