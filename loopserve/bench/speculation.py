"""Speculation against plain decoding, at temperature 1, on weights that are arranged to give good or bad drafts.

In an Ouro, the layers are computed but add nothing. The head reads only a few channels, which the norm that closes a
loop shrinks. So the logits fade from loop to loop, and the last loop's tokens are nearly random and do not repeat.
Other models keep their weights.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from loopserve.bench import timing
from loopserve.bench.beside_vllm import default_rates
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import FULL_DEPTH, Workload, with_params
from loopserve.engine import Engine
from loopserve.engine.protocol import Prompt
from loopserve.errors import ConfigError
from loopserve.models.ouro import Ouro
from loopserve.sampling_params import SamplingParams
from loopserve.scheduler.speculation import Speculation

GOOD, NEVER_RIGHT = 0.91, 0.0
"""The shares of draws that are right after the first loop. The first is what sbalaji09/coreprof, on GitHub,
reports for the real Ouro-1.4B on GSM8K."""
FADE, QUICK_FADE = 0.33, 0.02  # from one loop to the next. With the first, 97% and 99% are right after loops 2 and 3.
PUBLISHED_MIX = 0.016, 0.743, 0.241  # the real Ouro-1.4B's exits at a threshold of 0.5, from the same report
EDITED_EVERY = 12  # tokens, in the prompts of `editing`


class Case(NamedTuple):
    share: float | None
    """None leaves the weights as they are."""
    workload: Workload


def arrange(engine: Engine, share: float) -> None:
    """Set weights with which this share of the draws is right after the first loop."""
    weights = {name: target.view for name, target in engine.worker.loader.stored.items()}
    norm, head = torch.ones_like(weights["model.norm.weight"]), torch.zeros_like(weights["lm_head.weight"])
    fading = slice(len(norm) // 16)
    norm[fading] = FADE if share else QUICK_FADE
    head[:, fading].normal_(generator=torch.Generator(head.device).manual_seed(0))

    state, logits = weights["model.embed_tokens.weight"][:256].float(), []
    for _ in range(engine.num_loops):
        state = state * state.square().mean(1, keepdim=True).rsqrt() * norm
        logits.append(state @ head.float().T)
    if share:  # normal noise of a small spread s on the logits changes s / sqrt(pi) of the draws
        head *= (1 - share) * math.sqrt(math.pi) / (logits[0] - logits[-1]).std(1).mean()
    else:  # only the last loop's logits are small beside the sampler's noise
        head *= 0.4 / logits[-1].std()
    silenced = {name: torch.zeros_like(view) for name, view in weights.items() if name.endswith("_2.weight")}
    engine.update_weights(silenced | {"model.norm.weight": norm, "lm_head.weight": head})


def _with_answer(engine: Engine, prompt: list[int], params: SamplingParams) -> list[int]:
    """The prompt with its own answer in it, some tokens changed. Arranged weights see only a prompt's last token."""
    (output,) = engine.generate([prompt], [params])
    answer = np.array(output.outputs[0].token_ids)
    answer[EDITED_EVERY - 1 :: EDITED_EVERY] = prompt[: len(answer) // EDITED_EVERY]
    return [*prompt[: -1 - len(answer)], *answer.tolist(), prompt[-1]]


def _requests(engine: Engine, workload: Workload) -> list[tuple[Prompt, SamplingParams]]:
    requests = with_params(workload.requests(shape_of(engine)), temperature=1)
    if workload.name == "editing":
        return [(_with_answer(engine, prompt, params), params) for prompt, params in requests]
    if workload.name != "scoring":
        return list(requests)
    texts = np.random.default_rng(1).integers(shape_of(engine).vocab_size, size=(len(requests), workload.output))
    requests = with_params(requests, exit_trace=None, exit_threshold=0.5)
    return [
        ({"prompt_token_ids": prompt, "completion": text}, params)
        for (prompt, params), text in zip(requests, texts.tolist(), strict=True)
    ]


def _measure(setup: Setup, cases: list[Case], speculate: bool) -> Iterator[tuple[timing.Timing, list[float]]]:
    """Each case's median run, and the shares of its tokens that had settled after each loop."""
    with setup.load(speculate=speculate) as llm:
        engine, arranged = llm.engine, None
        scheduler, passes = engine.scheduler, engine.info.capacity.passes
        for share, workload in cases:
            if share is not None and share != arranged:
                arrange(engine, arranged := share)
            requests, runs = _requests(engine, workload), []
            for _ in range(setup.repeats):  # each run starts without knowing how good the drafts are
                scheduler.speculation = Speculation(scheduler.capacity, scheduler.speculation.costs)
                runs.append(timing.run(engine, requests, workload.concurrency))
            settled = np.cumsum(scheduler.speculation.settled_at)[passes.of(1) :]
            yield timing.median_run(runs, lambda run: run.rate), (settled / settled[-1]).tolist() if settled[-1] else []


def speculation(setup: Setup) -> Iterator[Row]:
    if setup.options.get("speculate"):
        raise ConfigError("this suite compares speculation with plain decoding: leave out --speculate")
    model, chosen = setup.outline(), list(filter(setup.selected, setup.preset.speculated))
    plain_text = [each for each in chosen if each.name not in ("editing", "scoring")]
    cases = [Case(None, each) for each in chosen if each.name == "scoring" and model.shape.num_loops > 1]
    if isinstance(model, Ouro) and model.shape.num_loops > 1 and not model.tied:
        cases += [Case(GOOD, each) for each in chosen if each.name != "scoring"]
        cases += [Case(GOOD, replace(each, mix=PUBLISHED_MIX)) for each in plain_text]
        cases += [Case(NEVER_RIGHT, each) for each in plain_text]
    else:
        cases += [Case(None, each) for each in plain_text]
    vllm = default_rates(setup, plain_text)
    once = [case for case in cases if case.share != NEVER_RIGHT]  # plain decoding is as fast with either weights
    plain = {case.workload: run for (run, _), case in zip(_measure(setup, once, speculate=False), once, strict=True)}
    for (run, settled), (share, workload) in zip(_measure(setup, cases, speculate=True), cases, strict=True):
        yield {
            "workload": workload.name,
            "concurrency": workload.concurrency,
            "prompt": workload.prompt,
            "output": workload.output,
            "exits": "rule" if workload.name == "scoring" else "none" if workload.mix == FULL_DEPTH else "replayed",
            "share_arranged": share,
            **{f"share_loop_{loop}": settled[loop - 1] if loop < len(settled) else None for loop in (1, 2, 3)},
            **({"vllm_tokens_per_s": vllm.get(replace(workload, mix=FULL_DEPTH))} if vllm else {}),
            "plain_tokens_per_s": plain[workload].rate,
            "tokens_per_s": run.rate,
            "speed_up": run.rate / plain[workload].rate,
            "ticks_per_token": run.decode_ticks / run.tokens,
            "preemptions": run.preemptions,
        }
