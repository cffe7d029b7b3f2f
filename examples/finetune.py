"""Supervised fine-tuning on a file of prompts and answers, over varying depths, and with an exit gate if wanted.

With --loop-layers it loops a plain model, and without it trains that model alike. docs/looping.md is the guide.
"""

import argparse
import math
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import checkpoints, flags
from common.data import Epochs, micro_batches, read_job
from common.loops import exit_loss, mean_loops
from common.models import load_model, start_llm, with_lora

from loopserve import LLM, ConfigError, LoopserveError, SamplingParams
from loopserve.evaluation.row_source import RowSource
from loopserve.evaluation.settings import Setting
from loopserve.evaluation.workloads import Texts

HELD_OUT = 100
WARM_UP_STEPS = 10
GRADED_THRESHOLD = 0.5


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]
    depths: Sequence[int] = ()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


def tokenise(source: RowSource, llm: LLM) -> list[Example]:
    """The tokens that `loopserve eval --perplexity` scores, and then the one that ends an answer."""
    engine, examples = llm.engine, []
    (workload,) = source.workloads(llm, Setting(engine.num_loops))
    assert isinstance(workload, Texts) and engine.tokenizer is not None
    for (query,), _ in workload.texts:
        group = engine.prepare_request("", query.prompt, query.params).group
        of_turn = engine.tokenizer.end_of_turn_ids if "messages" in query.prompt else None
        ends = sorted(of_turn or engine.tokenizer.eos_token_ids or engine.info.eos)
        room = engine.max_model_len - len(group.prompt)
        examples.append(Example(group.prompt.tolist(), [*group.forced.tolist(), *ends[:1]][:room]))
    return examples


def at_random_depths(example: Example, fewest: int, most: int, rng: random.Random) -> Example:
    """Half of the examples run as under some `max_loops`. The others run as under an exit rule, token by token."""
    if rng.random() < 0.5:
        return example._replace(depths=[rng.randint(fewest, most)] * len(example.answer))
    return example._replace(depths=[most, *(rng.randint(fewest, most) for _ in example.answer[1:])])


def accumulate_gradients(model: Any, examples: list[Example], args: argparse.Namespace) -> float:
    """Returns the mean cross-entropy of the answers' tokens, each at its own depth."""
    tokens, total = sum(len(each.answer) for each in examples), 0.0
    for batch in micro_batches(examples, args.micro_batch_tokens):
        scores = model(*zip(*batch, strict=True), per_loop=args.loop_cost is not None)
        loss = cross_entropy = -scores.logprobs.sum()
        if args.loop_cost is not None:
            # The gate only judges the loops. If it also weighted their training, those it skips would never improve.
            scores = scores._replace(loop_logprobs=scores.loop_logprobs.detach())
            loss = loss + exit_loss(scores, args.loop_cost).sum()
        (loss / tokens).backward()
        total += cross_entropy.item()
    return total / tokens


def state_size(llm: LLM, example: Example) -> float:
    """The mean L1 norm of the states that a gate reads. A step of Adam moves its logit by up to this times the rate."""
    prompt = {"prompt_token_ids": example.prompt, "completion": example.answer[:8]}
    (output,) = llm.generate(prompt, SamplingParams(loop_hidden_states=True))
    states: list[Any] = [loop.hidden_state for token in output.outputs[0].loop_outputs or () for loop in token]
    return float(torch.stack(states).abs().sum(1).mean())


def grade(llm: LLM, examples: list[Example]) -> dict[str, dict[str, float]]:
    """The engine's perplexity and mean loops, at fixed depths and under the gate."""
    most = llm.engine.num_loops
    depths = [depth for depth in range(1, most + 1) if depth <= 4 or depth.bit_count() == 1 or depth == most]
    settings = {f"max_loops={depth}": SamplingParams(min_loops=depth, max_loops=depth) for depth in depths}
    if "gate" in llm.engine.info.exit_rules:
        settings[f"exit_threshold={GRADED_THRESHOLD}"] = SamplingParams(
            exit_rule="gate", exit_threshold=GRADED_THRESHOLD
        )
    prompts, results = [{"prompt_token_ids": each.prompt, "completion": each.answer} for each in examples], {}
    for name, params in settings.items():
        samples = [output.outputs[0] for output in llm.generate(prompts, params)]
        loss = -sum(each.cumulative_logprob for each in samples) / sum(len(each.token_ids) for each in samples)
        results[name] = {"perplexity": math.exp(min(loss, 700)), "loops": mean_loops(samples)}
    return results


def train(
    llm: LLM, data: Epochs[Example], progress: checkpoints.Progress, rng: random.Random, args: argparse.Namespace
) -> None:
    engine, trains_gate = llm.engine, args.loop_cost is not None

    def grade_held_out(moment: str) -> None:
        for setting, result in grade(llm, data.held_out).items() if data.held_out else ():
            progress.held_out.append({"step": len(progress.steps), "setting": setting, **result})
            figures = "perplexity {perplexity:.3f}  loops {loops:.2f}".format(**result)
            print(f"held-out {moment}: {setting:18}  {figures}", flush=True)

    if not progress.steps:
        grade_held_out("before")
    rates = [args.lr, args.gate_lr / state_size(llm, data.draw(1, 0)[0])] if trains_gate else [args.lr]
    engine.suspend("recompute", weights="discard")  # the trainer now has the device's memory
    base = load_model(llm, args, add_gate=trains_gate)
    gate = base.model.early_exit_gate.float() if "gate" in engine.info.exit_rules else torch.nn.Module()
    model = with_lora(base, args, leave_out=gate)
    gate.requires_grad_(False)
    groups = [[weight for weight in model.parameters() if weight.requires_grad]]
    if trains_gate:
        groups.append(list(gate.requires_grad_(True).parameters()))
    optimizer = torch.optim.Adam([{"params": group} for group in groups], fused=True)
    checkpoints.resume(llm, model, optimizer, progress, args)

    for step in range(len(progress.steps) + 1, args.steps + 1):
        drawn = data.draw(args.prompts, (step - 1) * args.prompts)
        examples = [at_random_depths(each, args.min_loops, engine.num_loops, rng) for each in drawn]
        loss = accumulate_gradients(model, examples, args)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min(1, step / WARM_UP_STEPS) * (1 - (step - 1) / args.steps)
            if not torch.nn.utils.clip_grad_norm_(group["params"], 1.0).isfinite():
                raise LoopserveError(f"the gradient of step {step} is not finite. Lower --lr or --loop-step")
        optimizer.step()
        optimizer.zero_grad()

        progress.steps.append({"loss": loss})
        print(f"step {step:4}  loss {loss:.3f}", flush=True)
        if data.held_out and (step == args.steps or (args.grade_every and step % args.grade_every == 0)):
            engine.update_weights(model)
            engine.resume()
            grade_held_out("after" if step == args.steps else f"at step {step}")
            engine.suspend("recompute", weights="discard")
        if step == args.steps or step % args.save_every == 0:
            print(f"saved {checkpoints.save(args.output, model, optimizer, progress, rng)}", flush=True)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    flags.add_model_flags(parser.add_argument_group("model").add_argument)

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=flags.count, default=250, help="updates")
    add("--prompts", type=flags.count, default=16, help="rows per step")
    add("--lr", type=flags.amount, help="highest learning rate, which falls to 0: 1e-4, tenfold for LoRA")
    add("--min-loops", type=flags.count, default=1, help="fewest loops for a token in training")
    add("--loop-cost", type=flags.amount, help="train a gate, added if need be, at this many nats for each loop")
    add("--gate-lr", type=flags.amount, default=1.0, help="about the most that a step moves the gate's logit")
    add("--seed", type=int, default=0, help="of the rows' order, the depths and the adapter")

    add = parser.add_argument_group("data, read as by `loopserve eval --perplexity`").add_argument
    add("--data", type=Path, required=True, metavar="FILE", help="prompts and answers, as JSON Lines, CSV or TSV")
    flags.add_data_flags(add)

    add = parser.add_argument_group("results").add_argument
    add("--held-out", type=flags.at_least(0), help=f"rows to grade and not train on: {HELD_OUT}, or at most a tenth")
    flags.add_checkpoint_flags(add, save_every=100)

    args = flags.parse_flags(parser, argv)
    if not args.output:
        parser.error("--output is required")
    if args.loop_cost is None and args.gate_lr != parser.get_default("gate_lr"):
        parser.error("--gate-lr needs --loop-cost")
    if args.lr is None:
        args.lr = 1e-3 if args.lora_rank else 1e-4
    return args


def run(args: argparse.Namespace) -> None:
    source = RowSource(read_job(args, SamplingParams()), args.answer_column, "exact", None, perplexity=True)
    progress = checkpoints.begin(args, rng := random.Random(args.seed))
    if checkpoints.is_finished(progress, args):
        return
    with start_llm(args, add_gate=args.loop_cost is not None) as llm:
        if args.min_loops > llm.engine.num_loops:
            raise ConfigError(f"--min-loops is above the model's number of loops ({llm.engine.num_loops})")
        train(llm, Epochs(tokenise(source, llm), str(args.data), HELD_OUT, args), progress, rng, args)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except (LoopserveError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
