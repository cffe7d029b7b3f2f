"""An in-process model for lm-eval. Importing this module also registers it there as `loopserve`."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import lm_eval.models  # noqa: F401  # lm-eval lists its own models only if its registry is still empty
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from loopserve.errors import ConfigError, InvalidRequestError, LoopserveError
from loopserve.evaluation.samples import Query, Run, Sample, is_scored, mean_loops, scoring_query
from loopserve.llm import LLM
from loopserve.params import SamplingParams
from loopserve.settings import declared

_logger = logging.getLogger(__name__)

_DEFAULT_MAX_TOKENS = 256  # lm-eval's
_TASK_SETTING_NAMES = {"max_gen_toks": "max_tokens", "min_new_tokens": "min_tokens", "until": "stop"}
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1, "n": 1}


@register_model("loopserve")
class LoopserveLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is an `LLM`, or a model to load. `options` are fields of `SamplingParams`, or options of `LLM`.

    A context runs every loop, and a continuation follows the exit rule. Sampling settings that are given here replace
    a task's own. `run` replaces the call to the engine.
    """

    def __init__(
        self,
        pretrained: LLM | str | os.PathLike[str] = "demo",
        *,
        run: Run | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        del batch_size, max_batch_size  # lm-eval passes these to every model, and the engine forms its own batches
        super().__init__()
        self._settings: dict[str, Any] = {
            name: options.pop(name) for name in list(options) if name in declared(SamplingParams)
        }
        self._params = SamplingParams(**self._settings)
        if self._params.n > 1:
            raise InvalidRequestError("n does not apply to lm-eval, where a task sets its own `repeats`")
        if isinstance(pretrained, LLM) and options:
            raise ConfigError(f"{', '.join(options)}: not a sampling setting, and the model is already loaded")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        if self.llm.engine.tokenizer is None:
            raise ConfigError("lm-eval needs a tokenizer, and the checkpoint has none")
        self._tokenizer = self.llm.engine.tokenizer
        self._bos = self._tokenizer.named_tokens.get("bos_token")
        self._run = run or self._generate
        self._samples: list[Sample] = []

    @property
    def eot_token_id(self) -> int:
        if not (ends := self._tokenizer.eos_token_ids or self.llm.engine.info.eos):
            raise ConfigError("this task needs an end-of-text token, and the checkpoint names none")
        return min(ends)

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.encode(self._bos, False)[0] if self._bos else self.eot_token_id

    @property
    def max_length(self) -> int:
        """The most input tokens. The engine also counts the last token that they predict."""
        return self.llm.engine.max_model_len - 1

    @property
    def tokenizer_name(self) -> str:
        return os.fspath(self.llm.engine.config.model).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not (self._bos and string.startswith(self._bos))
        return self._tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        return self._tokenizer.encode_chat(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            allow_control_tokens=True,
        )[0]

    def get_model_info(self) -> dict[str, object]:
        """`simple_evaluate` asks for this at its end, and puts it in `config`. The count then starts anew."""
        samples, self._samples = self._samples, []
        return {"mean_loops": mean_loops(samples), "sampling_params": self._settings}

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], tokens) for _, context, tokens in requests if tokens]
        if longest := max((len(tokens) for _, tokens in pairs if len(tokens) > self.max_length), default=0):
            raise InvalidRequestError(
                f"a continuation has {longest} tokens, and max_model_len is {self.max_length + 1}"
            )
        contexts = self._fit([(context, len(tokens)) for context, tokens in pairs])
        queries = [
            scoring_query({"prompt_token_ids": context}, tokens, self._params)
            for context, (_, tokens) in zip(contexts, pairs, strict=True)
        ]
        scores = ((sample.logprob, sample.likeliest == len(sample.token_ids)) for sample in self._answers(queries))
        return [next(scores) if tokens else (0.0, True) for _, _, tokens in requests]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        prefix, windows = self.prefix_token_id, []
        for request in requests:
            overlapping = get_rolling_token_windows(self.tok_encode(request.args[0]), prefix, self.max_length, 1)
            windows.append([(None, context, tokens) for context, tokens in map(make_disjoint_window, overlapping)])
        scores = iter(self._loglikelihood_tokens([window for own in windows for window in own]))
        return [sum((next(scores)[0] for _ in own), 0.0) for own in windows]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        params = [self._generation_params(request.args[1], index) for index, request in enumerate(requests)]
        contexts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        contexts = self._fit([(context, own.max_tokens or 1) for context, own in zip(contexts, params, strict=True)])
        queries = [Query({"prompt_token_ids": context}, own) for context, own in zip(contexts, params, strict=True)]
        return [sample.text for sample in self._answers(queries)]

    def _generation_params(self, task_settings: Mapping[str, Any], index: int) -> SamplingParams:
        given = normalize_gen_kwargs(dict(task_settings), _DEFAULT_MAX_TOKENS)
        settings: dict[str, Any] = {"temperature": 1.0 if given.pop("do_sample") else 0.0}
        for key, value in given.items():
            name = _TASK_SETTING_NAMES.get(key, key)
            if name in declared(SamplingParams) and name not in _NEUTRAL:
                settings[name] = value
            elif value is not None and value != _NEUTRAL.get(name):
                raise InvalidRequestError(f"the task's generation setting {key}={value!r} is not supported")
        stops = [*filter(None, settings["stop"]), *(self._params.stop or ())]
        settings |= self._settings | {"stop": stops}
        params = SamplingParams(**settings)
        # lm-eval repeats a request to get several samples, so each needs a seed of its own.
        return replace(params, seed=((params.seed or 0) * 2**32 + index) % 2**64)

    def _fit(self, contexts: Sequence[tuple[list[int], int]]) -> list[list[int]]:
        """Cuts each context's start to make room for its number of further tokens, as lm-eval's own models do."""
        limit = self.llm.engine.max_model_len
        if (most := max((more for _, more in contexts), default=0)) >= limit:
            raise InvalidRequestError(
                f"the task generates up to {most} tokens, and max_model_len is {limit}. Lower max_tokens"
            )
        if cut := sum(len(context) + more > limit for context, more in contexts):
            _logger.warning("%d of %d contexts lose their start, to fit %d tokens", cut, len(contexts), limit)
        return [context[more - limit :] for context, more in contexts]

    def _answers(self, queries: Sequence[Query]) -> list[Sample]:
        samples = [own[0] for own in self._run(queries)]
        if error := next((sample.error for sample in samples if sample.error), None):
            raise LoopserveError(f"an answer failed: {error}")
        self._samples += samples
        return samples

    def _generate(self, queries: Sequence[Query]) -> list[list[Sample]]:
        outputs = self.llm.generate([query.prompt for query in queries], [query.params for query in queries])
        return [
            [Sample.of(output.outputs[0], is_scored(query))] for query, output in zip(queries, outputs, strict=True)
        ]
