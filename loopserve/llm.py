"""`LLM`: generate and chat."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, Self, Unpack

from rich.console import Console
from rich.progress import track

from loopserve.config import EngineConfig, EngineOptions
from loopserve.engine import Engine
from loopserve.engine.protocol import Prompt
from loopserve.errors import InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.params import SamplingParams

Message = Mapping[str, Any]


class LLM:
    """A model, loaded and ready. `model` is "demo", a folder or a Hub id; `EngineConfig` lists the options.

    Several threads may call it at once, and their prompts then run in one batch. As a context manager it releases
    everything that it holds.
    """

    def __init__(self, model: str | os.PathLike[str] = "demo", **options: Unpack[EngineOptions]) -> None:
        self.engine = Engine(EngineConfig(model=model, **options))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, with one set of settings or one for each. `use_tqdm` shows a progress bar.

        All prompts are checked before any of them runs. The results are in the order of the prompts.
        """
        batch = _as_batch(prompts)
        params = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params] * len(batch)
        if len(params) != len(batch):
            raise InvalidRequestError(f"there are {len(batch)} prompts and {len(params)} sets of sampling settings")
        with closing(self.engine.generate(batch, params)) as results:
            return list(track(results, "Generating", len(batch), console=Console(stderr=True)) if use_tqdm else results)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the checkpoint's chat template."""
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        options = {"add_generation_prompt": add_generation_prompt, "chat_template_kwargs": chat_template_kwargs}
        prompts = [{"messages": conversation, **options} for conversation in (messages if many else [messages])]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_batch(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch
