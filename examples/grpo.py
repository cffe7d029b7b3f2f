"""GRPO on one device, with rollouts from loopserve.

Without arguments it teaches the demo model, which needs four loops for hard digits, to do its sums in three.
For your own model and data, give --model and --data. docs/training.md is the guide.
"""

import argparse
import hashlib
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import grpo_checkpoints as checkpoints
import torch
from grpo_tasks import Problem, Rows, Sums, Task, answer, grade, mean_loops, read_rows
from torch import Tensor
from torch.nn import functional as F

from loopserve import LLM, CompletionOutput, ConfigError, LoopserveError
from loopserve.checkpoint import base_folder, locate, read_config
from loopserve.checkpoint.layout import TOKENIZER_FILES
from loopserve.config import EngineConfig
from loopserve.evaluation.plot import check_plot
from loopserve.models import model_from_config
from loopserve.system.extras import missing_extra
from loopserve.training import TrainableModel
from loopserve.training.resuming import digest, refuse_other_run

SUMS_LOOPS = 3
MAY_CHANGE_ON_RESUME = {
    *("steps", "lr", "micro_batch_tokens", "device", "gpu_memory_utilization"),
    *("output", "save_every", "grade_every", "resume", "plot"),
}


class Rollout(NamedTuple):
    prompt_ids: list[int]
    sample: CompletionOutput
    reward: float
    advantage: float


def roll_out(llm: LLM, problems: list[Problem], rng: random.Random, args: argparse.Namespace) -> list[Rollout]:
    """A group of samples for each problem. A sample's advantage is its reward, standardised within its group."""
    shared = {"n": args.samples, "temperature": args.temperature, "max_loops": args.max_loops}
    settings = [replace(each.params, seed=rng.getrandbits(63), **shared) for each in problems]
    if args.loop_cost:  # the gate learns only about loops that ran, so some groups must run deeper than it would
        settings = [replace(each, exit_threshold=rng.uniform(0.2, 1)) for each in settings]
    rollouts = []
    for problem, group in zip(problems, answer(llm, problems, settings), strict=True):
        rewards = torch.tensor([problem.reward(sample) for sample in group.outputs], dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / rewards.std() if rewards.min() < rewards.max() else rewards * 0
        for each in zip(group.outputs, rewards.tolist(), advantages.tolist(), strict=True):
            rollouts.append(Rollout(group.prompt_token_ids, *each))
    return rollouts


def learn(model: Any, optimizer: torch.optim.Optimizer, rollouts: list[Rollout], args: argparse.Namespace) -> None:
    """One update on fresh samples, where GRPO's probability ratio is 1 and needs no clipping."""
    useful = [each for each in rollouts if each.advantage or (args.loop_cost and each.reward)]
    for batch in micro_batches(useful, args.micro_batch_tokens):
        scores = model(
            [each.prompt_ids for each in batch],
            [each.sample.token_ids for each in batch],
            [each.sample.exit_depths for each in batch],
            args.temperature,
            per_loop=bool(args.loop_cost),
        )
        loss = -scores.logprobs.new_tensor([each.advantage for each in batch]) * scores.logprobs.sum(1)
        if args.loop_cost:
            loss += loss.new_tensor([each.reward for each in batch]) * exit_loss(scores, args.loop_cost)
        (loss.sum() / len(rollouts)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()  # the engine is about to need the gradients' memory


def exit_loss(scores: Any, loop_cost: float) -> Tensor:
    """[sample]: each token's cross-entropy plus the cost of its loops, expected under the gate's exits.

    Exits are not drawn at random, so a cost in the reward would send the gate no gradient. This does.
    """
    # The first token comes from the prompt, which runs every loop whatever the gate says.
    logprobs, gates, ran = scores.loop_logprobs[:, 1:], scores.gate_logits[:, 1:], scores.loop_mask[:, 1:]
    went_on = F.pad(ran[..., 1:], (0, 1))  # the last loop that ran takes all the chance that is left
    stays = F.logsigmoid(-gates) * went_on
    chances = (stays.cumsum(2) - stays + F.logsigmoid(gates) * went_on).exp() * ran
    loss: Tensor = (chances * (loop_cost * (ran.cumsum(2) - 1) - logprobs)).sum((1, 2))
    return loss


def micro_batches(rollouts: list[Rollout], limit: int) -> Iterator[list[Rollout]]:
    """As few as fit, since each call of the model has a fixed cost. A sample above the limit goes alone."""
    batch: list[Rollout] = []
    tokens = 0
    for each in rollouts:
        length = len(each.prompt_ids) + len(each.sample.token_ids)
        if batch and tokens + length > limit:
            yield batch
            batch, tokens = [], 0
        batch.append(each)
        tokens += length
    if batch:
        yield batch


def looped_range(args: argparse.Namespace) -> dict[str, Any]:
    return {"loop_layers": args.loop_layers, "num_loops": args.num_loops, "loop_step": args.loop_step}


def load_model(llm: LLM, args: argparse.Namespace) -> Any:
    """Float32 weights, which small updates do not round away. LoRA's frozen base needs no more than the engine has."""
    engine = llm.engine
    dtype = engine.dtype if args.lora_rank else torch.float32
    model = TrainableModel.from_pretrained(
        args.model,
        device=engine.device,
        dtype=dtype,
        engine_dtype=engine.dtype,
        loop_limit=engine.loop_limit,
        **looped_range(args),
    )
    if not args.lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(args.seed)
    head = model.get_output_embeddings()
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and each is not head]
    config = LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules=linear)
    adapted = get_peft_model(model, config)
    if args.model == "demo":  # its folder differs from one installation to the next
        config.base_model_name_or_path = "demo"
    return adapted


def describe_inputs(model: Any, llm: LLM, args: argparse.Namespace) -> dict[str, Any]:
    """What --model held, since its name can come to mean other contents."""
    folder = llm.engine.info.tokenizer_folder
    assert folder is not None
    return {
        "the model's config": model.checkpoint_config,
        "the adapter's base": model.weights_digest() if args.lora_rank else None,
        "the tokenizer": digest([(folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()]),
        "the stop tokens": sorted(llm.engine.info.eos),
    }


def train(llm: LLM, task: Task, progress: checkpoints.Progress, rng: random.Random, args: argparse.Namespace) -> None:
    engine = llm.engine

    def grade_held_out(moment: str) -> None:
        if task.held_out:
            accuracy, loops = grade(llm, task.held_out, args.max_loops)
            progress.held_out.append({"step": len(progress.steps), "accuracy": accuracy, "loops": loops})
            print(f"held-out accuracy {moment}: {accuracy:.1%}  loops {loops:.2f}", flush=True)

    if not progress.steps:
        grade_held_out("before")
    engine.suspend("recompute", weights="discard")
    model = load_model(llm, args)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    saved_inputs, progress.inputs = progress.inputs, describe_inputs(model, llm, args)
    if progress.steps:
        refuse_other_run(folder := args.output / f"step-{len(progress.steps)}", saved_inputs, progress.inputs)
        checkpoints.restore(folder, model, optimizer)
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
        loops = mean_loops([each.sample for each in rollouts])
        progress.steps.append({"reward": reward, "loops": loops})
        print(f"step {step:3}  reward {reward:.2f}  loops {loops:.2f}  {'#' * round(50 * reward)}", flush=True)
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
    top.set(ylabel="Mean reward", ylim=(-0.03, 1.03))
    bottom.set(xlabel="Step", ylabel="Mean loops per token")
    top.legend()
    figure.savefig(path)


def at_least(low: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {low}, got {text}")
        return value

    return number


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    count, amount = at_least(1), at_least(0, float)
    add = parser.add_argument_group("model").add_argument
    add("--model", default="demo", help="demo, a folder or a Hub id")
    add("--lora-rank", type=at_least(0), default=0, help="train a LoRA adapter of this rank; 0 trains every weight")
    add("--loop-layers", metavar="FIRST:END", help="loop layers FIRST to END - 1 of a Llama, Mistral or Qwen")
    add("--num-loops", type=count, help="how often those layers run, if not twice")
    add("--loop-step", type=float, metavar="STEP", help="a loop gives x + STEP * (layers(x) - x), if not with 1")
    add("--max-loops", type=count, help=f"most loops for a token: the model's, or {SUMS_LOOPS} without --data")
    add("--loop-cost", type=amount, default=0.0, help="train the exit gate, at this many nats for each loop")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--gpu-memory-utilization", type=float, default=0.4, help="the engine's share of the card while it generates")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=count, default=40, help="updates")
    add("--prompts", type=count, default=32, help="prompts per step")
    add("--samples", type=at_least(2), default=8, help="samples per prompt")
    add("--temperature", type=at_least(0.01, float), default=1.0, help="of the samples")
    add("--lr", type=amount, help="first learning rate, which falls to 0: 1e-6, 2e-4 for the demo, tenfold for LoRA")
    add("--micro-batch-tokens", type=count, default=8192, help="tokens in one backward pass; lower it to save memory")
    add("--seed", type=int, default=0, help="of the prompts' order, the samples and the adapter")
    add("--max-numbers", type=at_least(2), default=3, help="without --data: numbers in a training sum")

    add = parser.add_argument_group("data, read and graded as by `loopserve eval`").add_argument
    add("--data", type=Path, metavar="FILE", help="prompts and answers, as JSON Lines, CSV or TSV, instead of sums")
    before = set(vars(parser.parse_args([])))
    add("--input-format", default="auto", help="jsonl or csv, if the file's name does not say")
    add("--encoding", help="of --data, if it is not Unicode, as in cp1250")
    add("--ignore-column", action="append", metavar="NAME", help="a column that is data, though named like a setting")
    add("--prompt-column", help="the column or field of the prompt, if not prompt, question or problem")
    add("--answer-column", default="answer", help="the column or field of the answer")
    add("--match", default="auto", help="compare answers by auto, exact, number (Math-Verify) or pattern")
    add("--pattern", metavar="REGEX", help="the answer is this pattern's last match, or the group in it")
    add("--chat", action="store_true", help="send each prompt as a user's chat message")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--max-tokens", type=count, default=256, help="longest answer; one that is cut gets reward 0")
    add("--stop", action="append", metavar="TEXT", help="end an answer at this text; can be repeated")
    add("--skip-bad-rows", action="store_true", help="list the rows that cannot run, and train on the others")
    need_data = sorted(vars(parser.parse_args([])).keys() - before)

    add = parser.add_argument_group("results").add_argument
    add("--held-out", type=at_least(0), help="prompts to grade and not train on: 500, or at most a tenth of --data")
    add("--grade-every", type=count, metavar="STEPS", help="also grade them this often")
    add("--output", type=Path, metavar="FOLDER", help="keep the latest checkpoint here, as step-N")
    add("--save-every", type=count, default=20, metavar="STEPS", help="how often to save and plot")
    add("--resume", action="store_true", help="go on from the checkpoint in --output")
    add("--plot", type=Path, metavar="FILE", help="draw reward and loops, with matplotlib")

    args = parser.parse_args(argv)
    for name in need_data:
        if not args.data and getattr(args, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} needs --data")
    if args.data and args.max_numbers != parser.get_default("max_numbers"):
        parser.error("--max-numbers is for the demo's sums, and does not apply to --data")
    if args.resume and not args.output:
        parser.error("--resume needs --output")
    if args.lora_rank and find_spec("peft") is None:
        parser.error(missing_extra("--lora-rank needs PEFT", "train"))
    if args.lr is None:
        args.lr = (2e-4 if args.model == "demo" else 1e-6) * (10 if args.lora_rank else 1)
    if args.model != "demo" and os.path.isdir(args.model):  # an adapter names its base, and is loaded from elsewhere
        args.model = os.path.abspath(args.model)
    return args


def begin(args: argparse.Namespace, rng: random.Random) -> checkpoints.Progress:
    """A new run's progress, or that of the run to resume. A bad path fails here, before the training."""
    flags = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE_ON_RESUME}
    if args.output and args.data and not args.data.is_file():
        raise ConfigError("with --output, --data must be a file, so that --resume can tell whether it has changed")
    flags["data"] = args.data and args.data.is_file() and hashlib.sha256(args.data.read_bytes()).hexdigest()
    last = checkpoints.latest(args.output) if args.output else None
    if args.resume and not last:
        raise ConfigError(f"{args.output} has no checkpoint to resume")
    if last and not args.resume:
        raise ConfigError(f"{last} is an earlier run's checkpoint. Add --resume, or give another --output")
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    if args.plot:
        check_plot(args.plot)
        args.plot.parent.mkdir(parents=True, exist_ok=True)
    return checkpoints.read_progress(last, flags, rng) if last else checkpoints.Progress(flags)


def run(args: argparse.Namespace) -> None:
    rng, rows = random.Random(args.seed), read_rows(args) if args.data else None
    progress = begin(args, rng)
    if len(progress.steps) >= args.steps:
        print(f"the run has already taken {len(progress.steps)} steps. Raise --steps to go on")
        if args.plot:
            plot(progress, args.plot)
        return
    base = base_folder(folder := locate(args.model, weights=False))
    if args.lora_rank and base != folder:
        raise ConfigError(f"{args.model} is an adapter, and cannot be the base of another. To train on, use --resume")
    memory = {"gpu_memory_utilization": args.gpu_memory_utilization}
    options: dict[str, Any] = {"kv_cache_memory_bytes": 2**28} if args.model == "demo" else memory
    config = read_config(folder, EngineConfig(**looped_range(args)).overrides, base)
    if 1 < model_from_config(config).shape.loop_limit < (args.max_loops or 0):
        options["loop_limit"] = args.max_loops
    with LLM(args.model, device=args.device, **looped_range(args), **options) as llm:
        if args.loop_cost and llm.engine.info.exit_rule != "gate":
            raise ConfigError(f"--loop-cost trains the exit gate, and {args.model} has none")
        args.max_loops = args.max_loops or (llm.engine.num_loops if rows else min(SUMS_LOOPS, llm.engine.num_loops))
        train(llm, Rows(rows, llm, args) if rows else Sums(args), progress, rng, args)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except (LoopserveError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
