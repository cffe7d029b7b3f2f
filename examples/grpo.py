"""GRPO on one device: teach the demo model, which needs four loops for hard digits, to do its sums in three."""

import argparse
import itertools
import random
from collections.abc import Sequence

import torch
from sums import Sum, draw_sum, draw_sums, grade

from loopserve import LLM, RequestOutput, SamplingParams
from loopserve.training import TrainableOuro

MAX_LOOPS = 3
TEMPERATURE = 1.0


def rewards_of(sums: Sequence[Sum], groups: Sequence[RequestOutput]) -> torch.Tensor:
    """[prompt, sample]: 1 for a right answer, else 0."""
    solved = [[each.solved_by(sample) for sample in group.outputs] for each, group in zip(sums, groups, strict=True)]
    return torch.tensor(solved, dtype=torch.float32)


def learn(
    model: TrainableOuro, optimizer: torch.optim.Optimizer, groups: Sequence[RequestOutput], rewards: torch.Tensor
) -> None:
    """One update on fresh samples, where GRPO's probability ratio is 1 and needs no clipping."""
    optimizer.zero_grad()
    for group, reward in zip(groups, rewards, strict=True):
        if reward.min() == reward.max():
            continue  # every advantage is zero
        logprobs, _ = model(
            [group.prompt_token_ids] * len(group.outputs),
            [sample.token_ids for sample in group.outputs],
            [sample.exit_depths for sample in group.outputs],
            TEMPERATURE,
        )
        advantages = ((reward - reward.mean()) / reward.std()).to(logprobs.device)
        (-(advantages * logprobs.sum(1)).sum() / rewards.numel()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=40, help="updates")
    parser.add_argument("--prompts", type=int, default=32, help="sums per step")
    parser.add_argument("--samples", type=int, default=8, help="samples per sum")
    parser.add_argument("--max-numbers", type=int, default=3, help="numbers in a training sum; short ones are cheap")
    parser.add_argument("--lr", type=float, default=2e-4, help="first learning rate, which falls to 0")
    parser.add_argument("--held-out", type=int, default=500, help="sums of 2 to 6 numbers, graded before and after")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--seed", type=int, default=0, help="of the training sums and the samples")
    args = parser.parse_args(argv)

    rng, held_out = random.Random(args.seed), draw_sums(args.held_out, random.Random("held out"))
    fresh = (each for each in iter(lambda: draw_sum(rng, args.max_numbers), None) if each not in held_out)
    with LLM("demo", device=args.device, kv_cache_memory_bytes=2**28) as llm:
        engine = llm.engine
        model = TrainableOuro.from_pretrained("demo", device=engine.device)
        optimizer = torch.optim.Adam(model.parameters(), args.lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
        print(f"held-out accuracy before: {grade(llm, held_out, max_loops=MAX_LOOPS).accuracy:.1%}", flush=True)

        for step in range(1, args.steps + 1):
            sums = list(itertools.islice(fresh, args.prompts))
            settings = [
                SamplingParams(
                    n=args.samples,
                    temperature=TEMPERATURE,
                    max_loops=MAX_LOOPS,
                    max_tokens=len(each.answer) + 1,  # anything longer is wrong already
                    seed=rng.getrandbits(63),
                )
                for each in sums
            ]
            groups = llm.generate([each.prompt for each in sums], settings)
            rewards = rewards_of(sums, groups)

            engine.suspend("recompute", weights="discard")  # the trainer now has the device's memory
            learn(model, optimizer, groups, rewards)
            schedule.step()
            engine.update_weights(model.named_parameters())
            engine.resume()
            print(f"step {step:3}  reward {rewards.mean():.2f}  {'#' * round(50 * float(rewards.mean()))}", flush=True)

        print(f"held-out accuracy after: {grade(llm, held_out, max_loops=MAX_LOOPS).accuracy:.1%}")


if __name__ == "__main__":
    main()
