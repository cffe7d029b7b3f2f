"""Combines each row with the job's settings into a task, and checks it."""

import os
import reprlib
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from loopserve.batch.interrupts import Interrupt
from loopserve.batch.messages import note
from loopserve.batch.openai_batch import OpenAIRow
from loopserve.batch.prompt_rows import PromptEntry, refuse_bad_rows
from loopserve.batch.row_settings import CHAT_OPTIONS, PROMPT_OPTIONS
from loopserve.batch.runner import check_settings, run_prompts
from loopserve.errors import InputError, InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

_NOT_SAMPLING = {"model", "system", *CHAT_OPTIONS, *PROMPT_OPTIONS}
_Item = TypeVar("_Item")


def user_turn(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def prompt_fields(prompt: Any) -> Mapping[str, Any]:
    """A prompt as a mapping, to which further keys can be added."""
    return {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)


def is_scored(prompt: Any) -> bool:
    """Whether the prompt comes with its answer's tokens, which are then scored and not drawn."""
    return isinstance(prompt, dict) and "completion" in prompt


@dataclass(frozen=True, slots=True)
class Task:
    """A row that has passed its checks, as the engine takes it."""

    index: int
    """The row's place in the input, bad rows included."""
    entry: PromptEntry
    prompt: Any
    params: SamplingParams
    openai: OpenAIRow | None = None


@dataclass(frozen=True)
class Job:
    """The rows to run, and the settings that apply to all of them."""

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
        """Runs the checks that need no model."""
        if not self.skip_bad_rows:
            self.check(None)

    def check(self, engine: "EngineProtocol | None") -> tuple[list[Task], dict[int, PromptEntry]]:
        """The tasks to run, and the rows to skip by their index. The checks that need a model need `engine`."""
        if engine is not None:
            check_settings(engine, self.params)
        return self.convert_rows(partial(self.task, engine=engine))

    def convert_rows(self, convert: Callable[[int, PromptEntry], _Item]) -> tuple[list[_Item], dict[int, PromptEntry]]:
        """A row that `convert` refuses is bad. Bad rows end the job, or are noted and returned by their index."""
        items, bad = [], {}
        for index, entry in enumerate(self.entries):
            try:
                items.append(convert(index, entry))
            except (InputError, InvalidRequestError) as error:
                bad[index] = replace(entry, error=str(error))
        if not self.skip_bad_rows:
            refuse_bad_rows(list(bad.values()))
        for entry in bad.values():
            note(f"Skipped {entry.origin}: {entry.error}")
        if not items:
            raise InputError("every row is bad, so there is nothing to run")
        return items, bad

    def run(
        self, engine: "EngineProtocol", tasks: Sequence[Task], interrupt: Interrupt
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        prompts, params = [task.prompt for task in tasks], [task.params for task in tasks]
        return run_prompts(engine, prompts, params, interrupt, self.replicas)

    def task(self, index: int, entry: PromptEntry, engine: "EngineProtocol | None") -> Task:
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
        if entry.completion is not None and not is_scored(task.prompt):
            options["completion"] = entry.completion
        if options:
            task = replace(task, prompt={**prompt_fields(task.prompt), **options})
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
        """Refuses a row that asks for another model. Two paths to one folder name the same model."""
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
        fields = prompt_fields(prompt)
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
