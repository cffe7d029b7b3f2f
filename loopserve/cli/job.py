"""Runs a list of prompts through the engine, with a bounded number submitted at once."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from loopserve.cli.interrupts import Interrupt
from loopserve.cli.prompt_files import PromptEntry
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
    engine: "EngineProtocol", prompts: Sequence[Any], params: SamplingParams, interrupt: Interrupt, replicas: int = 1
) -> Generator[tuple[int, RequestOutput], None, None]:
    """Each output as it comes, with its prompt's index. What is unfinished at the end is aborted."""
    # Submit twice as many as can run, so that a freed slot always finds a request waiting.
    max_in_flight = replicas * max(2, 2 * engine.config.max_num_seqs // params.n)
    waiting = enumerate(prompts)
    running: dict[str, int] = {}
    try:
        while not interrupt:
            for index, prompt in islice(waiting, max_in_flight - len(running)):
                engine.add_request(str(index), prompt, params)
                running[str(index)] = index
            if not running:
                return
            for output in engine.step():
                index = running.pop(output.request_id) if output.finished else running[output.request_id]
                yield index, output
    except KeyboardInterrupt:
        running.clear()  # a step was cut in half, so the engine can only be closed
        raise
    finally:
        for request_id in running:
            engine.abort_request(request_id)


@dataclass(frozen=True)
class Job:
    """What `generate` was asked to do."""

    entries: Sequence[PromptEntry]
    params: SamplingParams
    chat: bool
    replicas: int = 1

    def __post_init__(self) -> None:
        for entry in self.entries:
            if entry.token_ids is not None and self.chat:
                raise InputError(f"{entry.origin}: --chat needs a prompt as text, not as prompt_token_ids")
            if entry.token_ids is None and not entry.text:
                raise InputError(f"{entry.origin}: the prompt is empty")

    def prompts(self) -> list[Any]:
        if self.chat:
            return [{"messages": [user_turn(entry.text or "")]} for entry in self.entries]
        return [entry.prompt for entry in self.entries]

    def run(self, engine: "EngineProtocol", interrupt: Interrupt) -> Generator[tuple[int, RequestOutput], None, None]:
        return run_prompts(engine, self.prompts(), self.params, interrupt, self.replicas)

    def check(self, engine: "EngineProtocol") -> None:
        check_settings(engine, self.params)
        for entry, prompt in zip(self.entries, self.prompts(), strict=True):
            if entry.token_ids is None and engine.tokenizer is None:
                raise InputError(
                    f"{entry.origin}: the model has no tokenizer. "
                    'Give --input a JSON Lines file with lines such as {"prompt_token_ids": [3, 4, 5]}'
                )
            try:
                engine.check_request(prompt, self.params)
            except InvalidRequestError as error:
                raise InputError(f"{entry.origin}: {error}") from error
