"""What each 8-bit format costs a model: how far its next-token distributions move from those of float32."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loopserve.bench.comparisons import INT8
from loopserve.bench.setup import Formats, Row, Setup
from loopserve.llm import LLM
from loopserve.sampling_params import SamplingParams

TEXTS, LENGTH = 8, 256

_ONE_AT_A_TIME = {"max_num_seqs": 1, "enforce_eager": True, "async_scheduling": False}
_FLOAT32 = {"dtype": "float32", **Formats()._asdict()}


def log_probabilities(options: Mapping[str, Any], texts: Sequence[Sequence[int]]) -> Tensor:
    """[position, token], for the positions of all texts in turn. They are scored as prompts, so at full depth.

    A prefix LM cannot score its prompt, so it gets the first token as the prompt and the rest as a completion.
    """
    found = []
    with LLM(**{**options, **_ONE_AT_A_TIME, "max_model_len": max(map(len, texts)) + 1}) as llm:
        engine, state = llm.engine, llm.engine.worker.runner.state
        for text in texts:
            if engine.info.shape.prefix_lm:
                scored = {"prompt_token_ids": text[:1], "completion": text[1:]}
                engine.add_request("text", scored, SamplingParams())
            else:
                engine.add_request("text", list(text), SamplingParams(max_tokens=1, prompt_logprobs=0))
            while engine.has_unfinished_requests():
                engine.step()
                found.append(state.logits[: int(state.report.logit_rows)].log_softmax(1).cpu())
    return torch.cat(found)


def losses(
    options: Mapping[str, Any], texts: Sequence[Sequence[int]], settings: Mapping[str, Formats]
) -> Iterator[Row]:
    exact = log_probabilities({**options, **_FLOAT32}, texts)
    for name, formats in settings.items():
        found = log_probabilities({**options, **formats._asdict()}, texts)
        yield {
            "setting": name,
            "positions": len(exact),
            "mean_kl_millinats": 1000 * float((exact.exp() * (exact - found)).sum(1).mean()),
            "share_same_likeliest": float((exact.argmax(1) == found.argmax(1)).float().mean()),
        }


def accuracy(setup: Setup) -> Iterator[Row]:
    """The model writes the texts itself, in float32 and at temperature 1, from one token each."""
    with setup.load(**_FLOAT32) as llm:
        tokens = min(LENGTH, llm.engine.max_model_len - 1) - 1
        params = [SamplingParams(seed=seed, max_tokens=tokens, ignore_eos=True) for seed in range(TEXTS)]
        outputs = llm.generate([[1]] * TEXTS, params)
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    yield from losses(setup.options, texts, {"no int8": Formats(), **INT8, "both": Formats("int8", "int8")})
