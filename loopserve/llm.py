"""`LLM`: generate, score and chat."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import cycle
from numbers import Integral
from typing import Any, Self, Unpack

from rich.console import Console
from rich.progress import track

from loopserve.config import EngineConfig, EngineOptions
from loopserve.engine import Engine
from loopserve.engine.protocol import Prompt
from loopserve.engine.suspend import SLEEP_LEVELS
from loopserve.errors import ConfigError, InvalidRequestError
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams
from loopserve.settings.checks import Checker
from loopserve.settings.vllm_arguments import CHAT, GENERATE, RESET_PREFIX_CACHE, SLEEP, check_keywords

Message = Mapping[str, Any]
Completion = str | Sequence[int]


class LLM:
    """A model, loaded and ready. `model` is "demo", a folder or a Hub id; `EngineConfig` lists the options.

    Several threads may call it at once, and their prompts then run in one batch. As a context manager it releases
    everything that it holds.
    """

    _hf_tokenizer: Any = None

    def __init__(self, model: str | os.PathLike[str] = "demo", **options: Unpack[EngineOptions]) -> None:
        self.engine = Engine(EngineConfig(model=model, **options))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
        **vllm_keywords: object,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, with one set of settings or one for each. `use_tqdm` shows a progress bar.

        All prompts are checked before any of them runs. The results are in the order of the prompts.
        """
        check_keywords(GENERATE, vllm_keywords)
        batch = _as_batch(prompts)
        params = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params] * len(batch)
        if len(params) != len(batch):
            raise InvalidRequestError(f"there are {len(batch)} prompts and {len(params)} sets of sampling settings")
        with closing(self.engine.generate(batch, params)) as results:
            return list(track(results, "Generating", len(batch), console=Console(stderr=True)) if use_tqdm else results)

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        completions: Completion | Iterable[Completion],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Like `generate`, with each completion's tokens in place of the sampler's. One prompt may have many.

        The completions run under the exit rule, or at the depths of `exit_trace`. Nothing stops one before its end.
        """
        batch, given = _as_batch(prompts), _as_batch(completions)
        if len(batch) not in (1, len(given)):
            raise InvalidRequestError(f"there are {len(batch)} prompts and {len(given)} completions")
        pairs = [_with_completion(prompt, completion) for prompt, completion in zip(cycle(batch), given)]
        return self.generate(pairs, sampling_params, use_tqdm=use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
        chat_template: str | None = None,
        continue_final_message: bool = False,
        allow_control_tokens: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        **vllm_keywords: object,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the checkpoint's chat template.

        Control tokens typed in a user's or a tool's message stay text, unless `allow_control_tokens` is set.
        The three arguments for tools are OpenAI's, and each sample has its `tool_calls`.
        """
        check_keywords(CHAT, vllm_keywords)
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        options = {
            "add_generation_prompt": add_generation_prompt,
            "chat_template_kwargs": chat_template_kwargs,
            "chat_template": chat_template,
            "continue_final_message": continue_final_message,
            "allow_control_tokens": allow_control_tokens,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
        }
        prompts = [{"messages": conversation, **options} for conversation in (messages if many else [messages])]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer as transformers loads it, which scripts for vLLM expect."""
        if find_spec("transformers") is None:
            raise ConfigError("get_tokenizer needs transformers: install it, or use llm.engine.tokenizer")
        if self.engine.tokenizer is None:
            raise ConfigError("the checkpoint has no tokenizer")
        if self._hf_tokenizer is None:
            from transformers import AutoTokenizer

            folder, template = self.engine.info.tokenizer_folder, self.engine.config.chat_template
            options = {"chat_template": template} if template else {}
            self._hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        return self._hf_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.engine.info.sampling_defaults)

    def sleep(self, level: int = 1, mode: str = "keep", **vllm_keywords: object) -> None:
        """As in vLLM: level 1 drops KV and offloads the weights, and 2 drops both.

        Open requests go on after `wake_up`, so vLLM's other modes are taken only while there are none.
        """
        check_keywords(SLEEP, vllm_keywords)
        check = Checker(ConfigError)
        if check.choice("mode", mode, ("abort", "wait", "keep")) != "keep" and self.engine.has_unfinished_requests():
            raise check.refuse("mode", '"keep" while requests are open', mode)
        self.engine.suspend("recompute", weights=SLEEP_LEVELS[check.integer("level", level, 1, 2)])

    def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Returns whether all of the engine is awake."""
        self.engine.resume(tags)
        return not self.engine.is_suspended

    def reset_prefix_cache(self, **vllm_keywords: object) -> bool:
        """Returns True, which is how vLLM reports success."""
        check_keywords(RESET_PREFIX_CACHE, vllm_keywords)
        self.engine.reset_prefix_cache()
        return True

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _with_completion(prompt: Prompt, completion: object) -> Prompt:
    if isinstance(prompt, Mapping):
        return {**prompt, "completion": completion}
    return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, "completion": completion}


def _as_batch(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch
