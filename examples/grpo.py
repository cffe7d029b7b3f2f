"""GRPO on one device, with rollouts from loopserve.

Without arguments it teaches the demo model, which needs four loops for hard digits, to do its sums in three.
For your own model and data, give --model and --data. docs/training.md is the guide.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import checkpoints, flags
from common.data import micro_batches
from common.loops import exit_loss, mean_loops
from common.models import load_model, start_llm, with_lora
from grpo_tasks import Problem, Rows, Sums, Task, answer, grade, read_rows

from loopserve import LLM, ConfigError, LoopserveError, RequestOutput, SamplingParams
from loopserve.evaluation.plot import check_plot

SUMS_LOOPS = 3
FILTERS = "top_p", "top_k", "min_p", "repetition_penalty"


class Rollout(NamedTuple):
    output: RequestOutput
    """With only this sample."""
    reward: float
    advantage: float

    @property
    def length(self) -> int:
        return len(self.output.prompt_token_ids) + len(self.output.outputs[0].token_ids)


def filters(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in FILTERS if (value := getattr(args, name)) is not None}


def roll_out(llm: LLM, problems: list[Problem], rng: random.Random, args: argparse.Namespace) -> list[Rollout]:
    """A group of samples for each problem. A sample's advantage is its reward, standardised within its group."""
    shared = {"n": args.samples, "temperature": args.temperature, "max_loops": args.max_loops} | filters(args)
    settings = [replace(each.params, seed=rng.getrandbits(63), **shared) for each in problems]
    if args.loop_cost:  # the gate learns only about loops that ran, so some groups must run deeper than it would
        settings = [replace(each, exit_threshold=rng.uniform(0.2, 1)) for each in settings]
    rollouts = []
    for problem, group in zip(problems, answer(llm, problems, settings), strict=True):
        rewards = torch.tensor([problem.reward(sample) for sample in group.outputs], dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / rewards.std() if rewards.min() < rewards.max() else rewards * 0
        for sample, reward, advantage in zip(group.outputs, rewards.tolist(), advantages.tolist(), strict=True):
            rollouts.append(Rollout(replace(group, outputs=[sample]), reward, advantage))
    return rollouts


def learn(model: Any, optimizer: torch.optim.Optimizer, rollouts: list[Rollout], args: argparse.Namespace) -> None:
    """One update on fresh samples, where GRPO's probability ratio is 1 and needs no clipping."""
    useful = [each for each in rollouts if each.advantage or (args.loop_cost and each.reward > 0)]
    for batch in micro_batches(useful, args.micro_batch_tokens):
        scores = model([each.output for each in batch], per_loop=bool(args.loop_cost))
        loss = -scores.logprobs.new_tensor([each.advantage for each in batch]) * scores.logprobs.sum(1)
        if args.loop_cost:
            loss += loss.new_tensor([each.reward for each in batch]).clamp(0, 1) * exit_loss(scores, args.loop_cost)
        (loss.sum() / len(rollouts)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()  # the engine is about to need the gradients' memory


def train(llm: LLM, task: Task, progress: checkpoints.Progress, rng: random.Random, args: argparse.Namespace) -> None:
    engine = llm.engine

    def grade_held_out(moment: str) -> None:
        if task.held_out:
            accuracy, loops = grade(llm, task.held_out, args.max_loops)
            progress.held_out.append({"step": len(progress.steps), "accuracy": accuracy, "loops": loops})
            figure = f"reward {moment}: {accuracy:.3f}" if args.reward else f"accuracy {moment}: {accuracy:.1%}"
            print(f"held-out {figure}  loops {loops:.2f}", flush=True)

    if not progress.steps:
        grade_held_out("before")
    engine.suspend("recompute", weights="discard")
    model = with_lora(load_model(llm, args), args)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    checkpoints.resume(llm, model, optimizer, progress, args)
    engine.update_weights(model)
    engine.resume()

    for step in range(len(progress.steps) + 1, args.steps + 1):
        rollouts = roll_out(llm, task.draw(args.prompts, (step - 1) * args.prompts, rng), rng, args)

        engine.suspend("recompute", weights="discard")  # the trainer now has the device's memory
        optimizer.param_groups[0]["lr"] = args.lr * (1 - (step - 1) / args.steps)
        learn(model, optimizer, rollouts, args)
        engine.update_weights(model)
        engine.resume()

        reward = sum(each.reward for each in rollouts) / len(rollouts)
        loops = mean_loops([each.output.outputs[0] for each in rollouts])
        progress.steps.append({"reward": reward, "loops": loops})
        bar = "" if args.reward else "#" * round(50 * reward)
        print(f"step {step:3}  reward {reward:.2f}  loops {loops:.2f}  {bar}", flush=True)
        if step == args.steps or (args.grade_every and step % args.grade_every == 0):
            grade_held_out("after" if step == args.steps else f"at step {step}")
        if step == args.steps or step % args.save_every == 0:
            if args.output:
                print(f"saved {checkpoints.save(args.output, model, optimizer, progress, rng)}", flush=True)
            if args.plot:
                plot(progress, args.plot)


def plot(progress: checkpoints.Progress, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 5), dpi=120, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    for axes, sampled, greedy in ((top, "reward", "accuracy"), (bottom, "loops", "loops")):
        axes.plot(range(1, len(progress.steps) + 1), [each[sampled] for each in progress.steps], label="Rollouts")
        points = [[each[name] for each in progress.held_out] for name in ("step", greedy)]
        axes.plot(*points, "o", label="Held out, greedy")
        axes.grid(alpha=0.3)
    top.set(ylabel="Mean reward", ylim=None if progress.flags.get("reward") else (-0.03, 1.03))
    bottom.set(xlabel="Step", ylabel="Mean loops per token")
    top.legend()
    figure.savefig(path)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    count, amount, at_least = flags.count, flags.amount, flags.at_least
    flags.add_model_flags(add := parser.add_argument_group("model").add_argument)
    add("--max-loops", type=count, help=f"most loops for a token: the model's, or {SUMS_LOOPS} without --data")
    add("--loop-cost", type=amount, default=0.0, help="train the exit gate, at this many nats for each loop")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=count, default=40, help="updates")
    add("--prompts", type=count, default=32, help="prompts per step")
    add("--samples", type=at_least(2), default=8, help="samples per prompt")
    add("--temperature", type=at_least(0.01, float), default=1.0, help="of the samples")
    for name in FILTERS:
        add(f"--{name.replace('_', '-')}", type=int if name == "top_k" else float, help="as in SamplingParams")
    add("--lr", type=amount, help="first learning rate, which falls to 0: 1e-6, 2e-4 for the demo, tenfold for LoRA")
    add("--seed", type=int, default=0, help="of the prompts' order, the samples and the adapter")
    add("--max-numbers", type=at_least(2), default=3, help="without --data: numbers in a training sum")

    add = parser.add_argument_group("data, read and graded as by `loopserve eval`").add_argument
    add("--data", type=Path, metavar="FILE", help="prompts and answers, as JSON Lines, CSV or TSV, instead of sums")
    before = set(vars(parser.parse_args([])))
    flags.add_data_flags(add)
    add("--reward", metavar="FILE.py:NAME", help="your function(sample, row), instead of 1 for a right answer")
    add("--match", default="auto", help="compare answers by auto, exact, number (Math-Verify) or pattern")
    add("--pattern", metavar="REGEX", help="the answer is this pattern's last match, or the group in it")
    add("--max-tokens", type=count, default=256, help="longest answer; one that is cut gets reward 0")
    add("--stop", action="append", metavar="TEXT", help="end an answer at this text; can be repeated")
    need_data = sorted(vars(parser.parse_args([])).keys() - before)

    add = parser.add_argument_group("results").add_argument
    add("--held-out", type=at_least(0), help="prompts to grade and not train on: 500, or at most a tenth of --data")
    flags.add_checkpoint_flags(add, save_every=20)
    add("--plot", type=Path, metavar="FILE", help="draw reward and loops at each save, with matplotlib")

    args = flags.parse_flags(parser, argv)
    for name in need_data:
        if not args.data and getattr(args, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} needs --data")
    if args.data and args.max_numbers != parser.get_default("max_numbers"):
        parser.error("--max-numbers is for the demo's sums, and does not apply to --data")
    for name in ("answer_column", "match", "pattern"):
        if args.reward and getattr(args, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} does not apply with --reward")
    if args.lr is None:
        args.lr = (2e-4 if args.model == "demo" else 1e-6) * (10 if args.lora_rank else 1)
    return args


def run(args: argparse.Namespace) -> None:
    rng, rows = random.Random(args.seed), read_rows(args) if args.data else None
    SamplingParams(**filters(args))  # a bad value or path fails here, before the model loads
    if args.plot:
        check_plot(args.plot)
        args.plot.parent.mkdir(parents=True, exist_ok=True)
    progress = checkpoints.begin(args, rng)
    if checkpoints.is_finished(progress, args):
        if args.plot:
            plot(progress, args.plot)
        return
    with start_llm(args, args.max_loops) as llm:
        if args.loop_cost and (rule := llm.engine.info.exit_rule) != "gate":
            remedy = f"defaults to {rule}. Run `loopserve set-defaults` on it with --exit-rule gate"
            cause = remedy if "gate" in llm.engine.info.exit_rules else "has none"
            raise ConfigError(f"--loop-cost trains the exit gate, and {args.model} {cause}")
        args.max_loops = args.max_loops or (llm.engine.num_loops if rows else min(SUMS_LOOPS, llm.engine.num_loops))
        train(llm, Rows(rows, llm, args) if rows else Sums(args), progress, rng, args)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except (LoopserveError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
