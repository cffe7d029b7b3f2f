"""Runs a list of prompts through the engine, with a bounded number submitted at once."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loopserve.cli.interrupts import Interrupt
from loopserve.cli.openai_batch import OpenAIRow
from loopserve.cli.prompt_rows import PromptEntry, refuse_bad_rows
from loopserve.cli.terminal import InputError
from loopserve.errors import InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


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
    max_samples = replicas * 2 * engine.config.max_num_seqs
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
        if entry.body is not None:
            row = OpenAIRow(entry.body, self.params, engine)
            task = Task(index, entry, self._as_chat(row.prompt), row.params, row)
        elif entry.prompt:
            params = replace(self.params, **entry.settings) if entry.settings else self.params
            task = Task(index, entry, self._as_chat(entry.prompt), params)
        else:
            raise InputError("the prompt is empty")
        if task.params.loop_hidden_states:
            raise InputError("loop_hidden_states is for Python only: results have no place for hidden states")
        if entry.completion is not None and not task.is_scored:
            fields = {"prompt": task.prompt} if isinstance(task.prompt, str) else task.prompt
            task = replace(task, prompt={**fields, "completion": entry.completion})
        if task.openai and "messages" in task.prompt and not task.openai.is_chat:
            raise InputError("--chat and --system do not apply to a request for /v1/completions")
        is_chat = isinstance(task.prompt, dict) and "messages" in task.prompt
        if self.allow_control_tokens and is_chat and (entry.body or {}).get("allow_control_tokens") is None:
            task = replace(task, prompt={**task.prompt, "allow_control_tokens": True})
        if engine is not None:
            if engine.tokenizer is None and (isinstance(task.prompt, str) or "prompt_token_ids" not in task.prompt):
                raise InputError(
                    "the model has no tokenizer. "
                    'Give --input a JSON Lines file with lines such as {"prompt_token_ids": [3, 4, 5]}'
                )
            engine.check_request(task.prompt, task.params)
        return task

    def _as_chat(self, prompt: Any) -> Any:
        """Applies --chat and --system. A conversation that has its own system message keeps it."""
        if not self.chat and self.system is None:
            return prompt
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if "prompt_token_ids" in fields:
            raise InputError(f"{'--chat' if self.chat else '--system'} needs a prompt as text, not as prompt_token_ids")
        if "messages" not in fields:
            fields = {"messages": [user_turn(fields["prompt"])]}
        first = fields["messages"][0]
        if self.system is None or (isinstance(first, dict) and first.get("role") in ("system", "developer")):
            return fields
        return {**fields, "messages": [{"role": "system", "content": self.system}, *fields["messages"]]}
