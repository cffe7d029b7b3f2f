"""Starts the engine and loads the trainer's model, with the same loops."""

import argparse
from typing import Any

import torch

from loopserve import LLM, ConfigError
from loopserve.checkpoint import base_folder, locate, read_config
from loopserve.config import EngineConfig
from loopserve.models import model_from_config
from loopserve.training import TrainableModel


def _looped_range(args: argparse.Namespace) -> dict[str, Any]:
    return {"loop_layers": args.loop_layers, "num_loops": args.num_loops, "loop_step": args.loop_step}


def start_llm(args: argparse.Namespace, max_loops: int | None = None, add_gate: bool = False) -> LLM:
    """`max_loops` may be above the model's number of loops."""
    base = base_folder(folder := locate(args.model, weights=False))
    if args.lora_rank and base != folder:
        raise ConfigError(f"{args.model} is an adapter, and cannot be the base of another. To train on, use --resume")
    memory = {"gpu_memory_utilization": args.gpu_memory_utilization}
    options: dict[str, Any] = {"kv_cache_memory_bytes": 2**28} if args.model == "demo" else memory
    config = read_config(folder, EngineConfig(**_looped_range(args)).overrides, base)
    if 1 < model_from_config(config).shape.loop_limit < (max_loops or 0):
        options["loop_limit"] = max_loops
    if add_gate:
        options["hf_overrides"] = {"add_gate": True}
    return LLM(args.model, device=args.device, **_looped_range(args), **options)


def load_model(llm: LLM, args: argparse.Namespace, add_gate: bool = False) -> Any:
    """Float32 weights, which small updates do not round away. LoRA's frozen base needs no more than the engine has."""
    engine = llm.engine
    return TrainableModel.from_pretrained(
        args.model,
        device=engine.device,
        dtype=engine.dtype if args.lora_rank else torch.float32,
        engine_dtype=engine.dtype,
        loop_limit=engine.loop_limit,
        add_gate=add_gate,
        **_looped_range(args),
    )


def with_lora(model: TrainableModel, args: argparse.Namespace, leave_out: object = None) -> Any:
    """If the flags ask for it, an adapter on each linear module but the head and `leave_out`."""
    if not args.lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(args.seed)
    others = model.get_output_embeddings(), leave_out
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and each not in others]
    config = LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules=linear)
    adapted = get_peft_model(model, config)
    if args.model == "demo":  # its folder differs from one installation to the next
        config.base_model_name_or_path = "demo"
    return adapted
