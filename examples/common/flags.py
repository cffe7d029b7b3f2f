"""The flags for the model, the data and the checkpoints."""

import argparse
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from loopserve.system.extras import missing_extra

Add: TypeAlias = Callable[..., object]
"""The `add_argument` of a group of flags."""


def at_least(low: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {low}, got {text}")
        return value

    return number


count, amount = at_least(1), at_least(0, float)


def add_model_flags(add: Add) -> None:
    add("--model", default="demo", help="demo, a folder or a Hub id")
    add("--lora-rank", type=at_least(0), default=0, help="train a LoRA adapter of this rank; 0 trains every weight")
    add("--loop-layers", metavar="FIRST:END", help="loop layers FIRST to END - 1 of a Llama, Mistral or Qwen")
    add("--num-loops", type=count, help="how often those layers run, if not twice")
    add("--loop-step", type=float, metavar="STEP", help="a loop gives x + STEP * (layers(x) - x), if not with 1")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--gpu-memory-utilization", type=float, default=0.4, help="the engine's share of the card while it runs")
    add("--micro-batch-tokens", type=count, default=8192, help="tokens in one backward pass; lower it to save memory")


def add_data_flags(add: Add) -> None:
    add("--input-format", default="auto", help="jsonl or csv, if the file's name does not say")
    add("--encoding", help="of --data, if it is not Unicode, as in cp1250")
    add("--ignore-column", action="append", metavar="NAME", help="a column that is data, though named like a setting")
    add("--prompt-column", help="the column or field of the prompt, if not prompt, question or problem")
    add("--answer-column", default="answer", help="the column or field of the answer")
    add("--chat", action="store_true", help="send each prompt as a user's chat message")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--skip-bad-rows", action="store_true", help="list the rows that cannot run, and train on the others")


def add_checkpoint_flags(add: Add, save_every: int) -> None:
    add("--grade-every", type=count, metavar="STEPS", help="also grade the held-out prompts this often")
    add("--output", type=Path, metavar="FOLDER", help="keep the latest checkpoint here, as step-N")
    add("--save-every", type=count, default=save_every, metavar="STEPS", help="how often to save")
    add("--resume", action="store_true", help="go on from the checkpoint in --output")


def parse_flags(parser: argparse.ArgumentParser, argv: Any) -> argparse.Namespace:
    args = parser.parse_args(argv)
    if args.resume and not args.output:
        parser.error("--resume needs --output")
    if args.lora_rank and find_spec("peft") is None:
        parser.error(missing_extra("--lora-rank needs PEFT", "train"))
    if args.model != "demo" and os.path.isdir(args.model):  # an adapter names its base, and is loaded from elsewhere
        args.model = os.path.abspath(args.model)
    return args
