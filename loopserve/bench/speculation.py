"""Speculation against plain decoding at full depth, on weights that are arranged to give good or bad drafts.

The layers are computed but add nothing. The norm that closes a loop keeps one half of the state and shrinks the other,
so the logits are a lasting part and a fading one. The head's scale for the fading half sets the acceptance rate.
"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from torch import Tensor

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import FULL_DEPTH
from loopserve.engine import Engine
from loopserve.errors import ConfigError
from loopserve.models.ouro import Ouro
from loopserve.scheduler.speculation import Speculation

SHARES = (0.0, 0.3, 0.6, 0.85, 0.98)
"""Acceptance rates of the drafts made after two loops. At 0, no draft from any loop is accepted."""
FADE = 0.05


def _disturbance(embedding: Tensor, head: Tensor, share: float) -> float:
    """The scale of the fading part at which this share of the greedy tokens stays unchanged, by bisection."""
    halves = zip(embedding[:2048].float().chunk(2, 1), head.float().chunk(2, 1), strict=True)
    lasting, fading = (states @ weights.T for states, weights in halves)
    low, high = 0.0, 4.0
    for _ in range(12):
        middle = (low + high) / 2
        holds = (lasting + middle * fading).argmax(1) == lasting.argmax(1)
        low, high = (middle, high) if holds.float().mean() > share else (low, middle)
    return low


def arrange(engine: Engine, head: Tensor, share: float) -> None:
    """Sets weights that give the acceptance rate `share`. `head` is the random one that the engine started with."""
    weights = {name: target.view for name, target in engine.worker.loader.stored.items()}
    embedding, norm = weights["model.embed_tokens.weight"], torch.ones_like(weights["model.norm.weight"])
    scale = _disturbance(embedding, head, share) / FADE**2 if share else FADE ** (0.5 - engine.num_loops)
    head = head.clone()
    norm.chunk(2)[1].fill_(FADE)
    head.chunk(2, 1)[1].mul_(scale)
    silenced = {name: torch.zeros_like(view) for name, view in weights.items() if name.endswith("_2.weight")}
    engine.update_weights(silenced | {"model.norm.weight": norm, "lm_head.weight": head})


def speculation(setup: Setup) -> Iterator[Row]:
    model = setup.outline()
    if not isinstance(model, Ouro) or model.shape.num_loops < 3 or model.tied:
        raise ConfigError("this suite arranges the weights of an Ouro with three loops or more and a head of its own")
    if setup.options.get("speculate"):
        raise ConfigError("this suite compares speculation with plain decoding: leave out --speculate")
    workloads = [replace(workload, mix=FULL_DEPTH) for workload in setup.short]
    plain = {workload: timing.median_rate(setup.runs(workload)) for workload in workloads}
    with setup.load(speculate=True) as llm:
        engine = llm.engine
        head = engine.worker.loader.stored["lm_head.weight"].view.clone()
        for share in SHARES:
            arrange(engine, head, share)
            for workload in workloads:
                requests, before, rates = workload.requests(shape_of(engine)), engine.stats(), []
                for _ in range(setup.repeats):  # each run estimates the acceptance rate afresh
                    engine.scheduler.speculation = learnt = Speculation(
                        engine.info.capacity, engine.scheduler.speculation.costs
                    )
                    rates.append(timing.run(engine, requests, workload.concurrency).rate)
                after, settled = engine.stats(), np.cumsum(learnt.settled_at)
                yield {
                    "share_arranged": share,
                    "share_measured": float(settled[2] / settled[-1]) if settled[-1] else None,
                    "concurrency": workload.concurrency,
                    "plain_tokens_per_s": plain[workload],
                    "tokens_per_s": median(rates),
                    "speed_up": median(rates) / plain[workload],
                    "ticks_per_token": (after.decode_ticks - before.decode_ticks)
                    / (after.decoded_tokens - before.decoded_tokens),
                }
