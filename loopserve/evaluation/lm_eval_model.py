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
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, default_gen_kwargs
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from loopserve.errors import ConfigError, InvalidRequestError, LoopserveError
from loopserve.evaluation.few_shot import label_stops
from loopserve.evaluation.generation import context_length, generate, refuse_unusable, reply_query
from loopserve.evaluation.samples import Query, Run, Sample, is_greedy, mean_loops, prompt_seeds, scoring_query
from loopserve.llm import LLM
from loopserve.sampling_params import SamplingParams
from loopserve.settings import declared

_logger = logging.getLogger(__name__)

_TASK_SETTING_NAMES = {"max_gen_toks": "max_tokens", "min_new_tokens": "min_tokens"}
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1, "n": 1}


@register_model("loopserve")
class LoopserveLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is an `LLM`, or a model to load. `options` are fields of `SamplingParams`, or options of `LLM`.

    A context runs every loop, and a continuation follows the exit rule. Sampling settings that are given here replace
    a task's own. `think_end_token` ends a thought that is not written in `<think>` tags. `run` replaces the call to
    the engine.
    """

    def __init__(
        self,
        pretrained: LLM | str | os.PathLike[str] = "demo",
        *,
        run: Run | None = None,
        think_end_token: str | int | None = None,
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
        refuse_unusable(self._params)
        if isinstance(pretrained, LLM) and options:
            raise ConfigError(f"{', '.join(options)}: not a sampling setting, and the model is already loaded")
        if options.setdefault("generation_config", "vllm") != "vllm":
            raise ConfigError("generation_config does not apply to lm-eval, where the task sets how to sample")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        if self.llm.engine.tokenizer is None:
            raise ConfigError("lm-eval needs a tokenizer, and the checkpoint has none")
        self._tokenizer = self.llm.engine.tokenizer
        self._bos = self._tokenizer.named_tokens.get("bos_token")
        if isinstance(think_end_token, int):
            think_end_token = self._tokenizer.token_text(think_end_token)
        self._think_end = think_end_token or None
        self._run = run or self._generate
        self._samples: list[Sample] = []
        self.truncated_contexts = 0
        """The contexts that lost their start, and the texts that were scored in several windows."""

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
        return context_length(self.llm.engine) - 1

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
        """`simple_evaluate` asks for this at its end, and puts it in `config`. The counts then start anew."""
        info: dict[str, object] = {
            "mean_loops": mean_loops(self._samples),
            "truncated": sum(sample.is_cut for sample in self._samples),
            "truncated_contexts": self.truncated_contexts,
            "sampling_params": self._settings,
        }
        self._samples, self.truncated_contexts = [], 0
        return info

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
        self.truncated_contexts += sum(len(each) > 1 for each in windows)
        scores = iter(self._loglikelihood_tokens([window for of_text in windows for window in of_text]))
        return [sum((next(scores)[0] for _ in of_text), 0.0) for of_text in windows]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """Returns the text after the thought. A response that was cut off is empty, unless the task set that length."""
        texts, params = [request.args[0] for request in requests], list(map(self._generation_params, requests))
        room = min(DEFAULT_MAX_GEN_TOKS, (self.max_length + 1) // 2)  # kept free for an answer without a limit
        tokens = [self.tok_encode(text) or [self.prefix_token_id] for text in texts]
        contexts = self._fit([(ids, each.max_tokens or room) for ids, each in zip(tokens, params, strict=True)])
        # lm-eval repeats a request to get several samples, and each copy needs another seed.
        seeds = prompt_seeds(texts, params[0].seed or 0) if params else ()
        queries = list(map(self._query, texts, contexts, params, seeds))
        responses = []
        for query, sample in zip(queries, self._answers(queries), strict=True):
            is_tasks_length = query.params.max_tokens is not None and "max_tokens" not in self._settings
            is_whole = not sample.is_cut or (is_tasks_length and self._think_end is None)
            responses.append((query.ending.answer(sample.text, sample.token_ids) or "") if is_whole else "")
        return responses

    def _query(self, text: str, context: list[int], params: SamplingParams, seed: int) -> Query:
        # Where a stop string of the task covers the next example, the response ends exactly where lm-eval's would.
        stops = [stop for stop in label_stops(text) if not any(given in stop for given in params.stop or ())]
        prompt, seeded = {"prompt_token_ids": context}, replace(params, seed=seed)
        return reply_query(self.llm.engine, prompt, seeded, text, stops, think_end=self._think_end)

    def _generation_params(self, request: Instance) -> SamplingParams:
        task_settings = dict(request.args[1])
        given = normalize_gen_kwargs(task_settings, 0)
        # lm-eval writes its default length into a task that has no generation settings.
        if not given["max_gen_toks"] or task_settings == default_gen_kwargs(task_settings.get("until")):
            given["max_gen_toks"] = None
        until = filter(None, given.pop("until"))
        settings: dict[str, Any] = {"temperature": 1.0 if given.pop("do_sample") else 0.0}
        for key, value in given.items():
            name = _TASK_SETTING_NAMES.get(key, key)
            if name in declared(SamplingParams) and name not in _NEUTRAL:
                settings[name] = value
            elif value is not None and value != _NEUTRAL.get(name):
                raise InvalidRequestError(f"the task's generation setting {key}={value!r} is not supported")
        stops = [*until, *(SamplingParams(stop=settings.get("stop")).stop or ()), *(self._params.stop or ())]
        settings |= self._settings | {"stop": stops}
        params = SamplingParams(**settings)
        refuse_unusable(params)
        if (request.repeats or 1) > 1 and is_greedy(params):
            raise InvalidRequestError(
                f"the task takes {request.repeats} samples of each prompt, and greedy decoding would make them all "
                "the same. Raise the temperature, or remove `repeats`"
            )
        return params

    def _fit(self, contexts: Sequence[tuple[list[int], int]]) -> list[list[int]]:
        """Cuts each context's start to leave room for the tokens that follow it, as lm-eval's models do."""
        limit, info = self.max_length + 1, self.llm.engine.info
        if (most := max((more for _, more in contexts), default=0)) >= limit:
            raise InvalidRequestError(
                f"the task generates up to {most} tokens, and max_model_len is {limit}. Lower max_tokens"
            )
        # A prompt that attends both ways must fit one tick. If the KV pool sets that size, the engine refuses instead.
        one_tick = info.capacity.prefill_rows
        longest = one_tick if info.shape.prefix_lm and one_tick < info.capacity.positions else limit
        fitted = [context[-min(limit - more, longest) :] for context, more in contexts]
        if cut := sum(len(kept) < len(context) for kept, (context, _) in zip(fitted, contexts, strict=True)):
            _logger.warning("%d of %d contexts lose their start, to fit %d tokens", cut, len(contexts), longest)
        self.truncated_contexts += cut
        return fitted

    def _answers(self, queries: Sequence[Query]) -> list[Sample]:
        samples = [each[0] for each in self._run(queries)]
        if error := next((sample.error for sample in samples if sample.error), None):
            raise LoopserveError(f"an answer failed: {error}")
        self._samples += samples
        return samples

    def _generate(self, queries: Sequence[Query]) -> list[list[Sample]]:
        outputs = generate(self.llm, queries)
        return [[Sample.of(output.outputs[0], query)] for query, output in zip(queries, outputs, strict=True)]
