"""Train the demo model from nothing, save a folder that `LLM` loads, and grade it with the engine."""

import argparse
import math
import random
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from sums import Sum, draw_sums, print_grades
from torch import Tensor
from torch.nn import functional as F

from loopserve import LLM
from loopserve.training import TrainableModel

EOS = 256  # the demo's tokenizer gives each byte its own value
CONFIG = {
    "architectures": ["OuroForCausalLM"],
    "model_type": "ouro",
    "vocab_size": 264,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "rope_theta": 1000.0,
    "total_ut_steps": 4,
    "early_exit_threshold": 0.5,
    "eos_token_id": EOS,
}
POSITIONS = 96  # holds the longest sum, and one shape spares a GPU from planning its kernels again
LEARNING_RATE, WARMUP_STEPS = 3e-3, 200
LOOP_COST = 0.01  # nats that another loop must gain
ENTROPY_BONUS = 0.02  # keeps the gate from settling on one depth before the others are any good


def loss_of(model: TrainableModel, sums: Sequence[Sum], device: torch.device) -> Tensor:
    """The cost expected under the gate's exits, plus the last loop's, so that full depth stays good."""
    rows = [list((each.prompt + each.answer).encode()) for each in sums]
    tokens = torch.tensor([row + [EOS] * (POSITIONS + 1 - len(row)) for row in rows], device=device)
    spans = torch.tensor([(len(each.prompt), len(each.prompt + each.answer)) for each in sums], device=device)
    at, (prompt_end, answer_end) = torch.arange(POSITIONS, device=device), spans.split(1, 1)

    # Prompts run every loop. Answers exit at a random threshold, so the model learns to read the KV of early exits.
    threshold = (0.2 + 1.1 * torch.rand(len(sums), 1, device=device)).clamp(max=1)
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        logits, gate_logits, _ = model.unroll(tokens[:, :-1], torch.where(at < prompt_end, 1.0, threshold))

    targets = tokens[:, 1:, None].expand_as(gate_logits)
    errors = F.cross_entropy(logits.flatten(0, 2), targets.flatten(), reduction="none").view_as(targets)
    gates = gate_logits[..., :-1]  # a position that reaches the last loop always exits
    log_exit = F.pad(F.logsigmoid(-gates).cumsum(2), (1, 0)) + F.pad(F.logsigmoid(gates), (0, 1))
    costs = errors + LOOP_COST * torch.arange(errors.shape[2], device=device) + ENTROPY_BONUS * log_exit
    scored = (at >= prompt_end - 1) & (at < answer_end)
    loss: Tensor = (((log_exit.exp() * costs).sum(2) + errors[..., -1]) * scored).sum() / scored.sum()
    return loss


def train(args: argparse.Namespace) -> TrainableModel:
    torch.manual_seed(args.seed)
    rng, device = random.Random(args.seed), torch.device(args.device)
    model = TrainableModel(CONFIG).to(device)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    step, progress, start = 0, 0.0, time.monotonic()
    while progress < 1:
        step += 1
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(step / WARMUP_STEPS, 1, 2 * (1 - progress))
        optimizer.zero_grad()
        loss = loss_of(model, draw_sums(args.batch_size, rng), device)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        seconds = time.monotonic() - start
        progress = max(step / args.steps, seconds / args.seconds)
        if step == 1 or step % 100 == 0 or progress >= 1:
            print(f"step {step:5}  loss {loss.item():.4f}  {seconds:4.0f} s", flush=True)
    return model


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("my-demo"), help="the folder to write")
    parser.add_argument("--steps", type=int, default=12000, help="updates")
    parser.add_argument("--seconds", type=float, default=math.inf, help="shorten the schedule to end within this time")
    parser.add_argument("--batch-size", type=int, default=256, help="sums per step")
    parser.add_argument("--sums", type=int, default=1000, help="sums to grade at the end")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu or cuda")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the training sums")
    args = parser.parse_args(argv)

    args.output.mkdir(parents=True, exist_ok=True)  # a bad path should fail before the training
    train(args).bfloat16().save_pretrained(args.output, tokenizer="demo")
    print(f"saved {args.output}", flush=True)
    with LLM(args.output, device=args.device, kv_cache_memory_bytes=2**28) as llm:
        print_grades(llm, draw_sums(args.sums, random.Random("held out")))


if __name__ == "__main__":
    main()
