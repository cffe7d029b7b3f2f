"""The checkpoints of a run. Each is a folder that `LLM` loads, and holds only safetensors and text."""

import argparse
import hashlib
import json
import os
import random
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from loopserve import LLM, CheckpointError, ConfigError
from loopserve.checkpoint import TensorFiles
from loopserve.checkpoint.layout import TOKENIZER_FILES
from loopserve.system.jsonfile import read_json
from loopserve.training.resuming import digest, read_state, refuse_other_run, write_state
from loopserve.training.saving import staged

PROGRESS = "progress.json"
MAY_CHANGE_ON_RESUME = {
    *("steps", "lr", "gate_lr", "micro_batch_tokens", "device", "gpu_memory_utilization"),
    *("output", "save_every", "grade_every", "resume", "plot"),
}


@dataclass
class Progress:
    flags: dict[str, Any]
    """The flags that a resumed run must repeat."""
    steps: list[dict[str, float]] = field(default_factory=list)
    """The figures of each step so far."""
    held_out: list[dict[str, Any]] = field(default_factory=list)
    """The step and the figures of each grading."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """The contents of the model that a resumed run must find again, mostly as digests."""


def begin(args: argparse.Namespace, rng: random.Random) -> Progress:
    """A new run's progress, or that of the run to resume. A bad path fails here, before the training."""
    flags = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE_ON_RESUME}
    if args.output and args.data and not args.data.is_file():
        raise ConfigError("with --output, --data must be a file, so that --resume can tell whether it has changed")
    flags["data"] = args.data and args.data.is_file() and hashlib.sha256(args.data.read_bytes()).hexdigest()
    if flags.get("reward"):
        path, _, name = args.reward.rpartition(":")
        flags["reward"] = f"{name} in {digest(Path(path).read_bytes())}"
    last = _latest(args.output) if args.output else None
    if args.resume and not last:
        raise ConfigError(f"{args.output} has no checkpoint to resume")
    if last and not args.resume:
        raise ConfigError(f"{last} is an earlier run's checkpoint. Add --resume, or give another --output")
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    return _read_progress(last, flags, rng) if last else Progress(flags)


def is_finished(progress: Progress, args: argparse.Namespace) -> bool:
    """Says so, if it is."""
    if len(progress.steps) < args.steps:
        return False
    print(f"the run has already taken {len(progress.steps)} steps. Raise --steps to go on")
    return True


def resume(
    llm: LLM, model: Any, optimizer: torch.optim.Optimizer, progress: Progress, args: argparse.Namespace
) -> None:
    """Notes what --model holds, since its name can come to mean other contents. Then restores any earlier steps."""
    saved, folder = progress.inputs, llm.engine.info.tokenizer_folder
    assert folder is not None
    progress.inputs = {
        "the model's config": model.checkpoint_config,
        "the adapter's base": model.weights_digest() if args.lora_rank else None,
        "the tokenizer": digest([(folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()]),
        "the stop tokens": sorted(llm.engine.info.eos),
    }
    if progress.steps:
        refuse_other_run(last := args.output / f"step-{len(progress.steps)}", saved, progress.inputs)
        _restore(last, model, optimizer)


def _latest(output: Path) -> Path | None:
    return max(_checkpoints(output), key=lambda path: int(path.name.removeprefix("step-")), default=None)


def _checkpoints(output: Path) -> list[Path]:
    return [path.parent for path in output.glob(f"*/{PROGRESS}") if re.fullmatch(r"step-[0-9]+", path.parent.name)]


def save(output: Path, model: Any, optimizer: torch.optim.Optimizer, progress: Progress, rng: random.Random) -> Path:
    """The new checkpoint gets its name only when it is whole, and only then is the one before it deleted."""
    partial, folder, older = output / "step-partial", output / f"step-{len(progress.steps)}", _checkpoints(output)
    shutil.rmtree(partial, ignore_errors=True)
    with staged(partial) as staging:
        # PEFT would otherwise ask the Hub whether the vocabulary has changed.
        model.save_pretrained(staging, **({"save_embedding_layers": False} if hasattr(model, "peft_config") else {}))
        write_state(staging, "optimizer", optimizer.state_dict())
        (staging / PROGRESS).write_text(json.dumps(asdict(progress) | {"rng": rng.getstate()}), encoding="utf-8")
    os.rename(partial, folder)
    for each in older:
        shutil.rmtree(each)
    return folder


def _read_progress(folder: Path, flags: dict[str, Any], rng: random.Random) -> Progress:
    """Also puts `rng` back where it was. Refuses the checkpoint of another run."""
    saved = read_json(folder / PROGRESS)
    try:
        version, state, gaussian = saved.pop("rng")
        rng.setstate((version, tuple(state), gaussian))
        progress = Progress(**saved)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder / PROGRESS} is damaged: {error!r}") from error
    options = {f"--{name.replace('_', '-')}": name for name in flags}
    before, now = ({option: each.get(name) for option, name in options.items()} for each in (progress.flags, flags))
    refuse_other_run(folder, before, now)
    return progress


def _restore(folder: Path, model: Any, optimizer: torch.optim.Optimizer) -> None:
    weights = dict(TensorFiles(folder).read())
    if hasattr(model, "peft_config"):
        from peft import set_peft_model_state_dict

        set_peft_model_state_dict(model, weights)
    else:
        for name, weight in model.named_parameters():
            weight.detach().copy_(weights[name])
    optimizer.load_state_dict(read_state(folder, "optimizer") or optimizer.state_dict() | _first_format(folder))


def _first_format(folder: Path) -> dict[str, Any]:
    """Adam's state from a checkpoint of the first format, which names each tensor "<parameter's index>.<name>"."""
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in load_file(folder / "optimizer" / "state.safetensors").items():
        index, name = key.split(".")
        state.setdefault(int(index), {})[name] = tensor
    return {"state": state}
