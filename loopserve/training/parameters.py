"""A family's parameters: as modules under the checkpoint's names, and as the `LoopSpec` that the kernels run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loopserve.checkpoint.adapters import merged_weights
from loopserve.errors import CheckpointError, ConfigError
from loopserve.layers.loader import some
from loopserve.layers.weights import Target, WeightMap, on_meta
from loopserve.models.base import Model
from loopserve.models.loop_spec import LoopSpec

_INITIAL_STD = 0.02
_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_KNOWN_FORWARDS = [kind.forward for kind in (nn.Module, nn.Linear, nn.Embedding, nn.Identity, nn.Dropout)]


def add_parameters(root: nn.Module, family: Model) -> tuple[str, str | None]:
    """Matrices sit in `nn.Linear` and `nn.Embedding`, where PEFT looks for them.

    Returns the names of the embedding's module and of the head's, which a tied head does not have.
    """
    spec = family.build(weights := WeightMap(on_meta, torch.float32))
    embedding = head = None
    for name, target in weights.targets.items():
        path, _, leaf = name.rpartition(".")
        if target.view is spec.embedding:
            # A normed branch would drown a small embedding. A tied one must suit the head.
            std = _INITIAL_STD if spec.head.weight is spec.embedding else 1 / spec.embedding_scale
            _attach(
                root, embedding := path, nn.Embedding.from_pretrained(std * torch.randn(target.shape), freeze=False)
            )
        elif len(target.shape) == 2 and leaf == "weight":
            _attach(root, path, linear := nn.Linear(*target.shape[::-1], bias=False))
            nn.init.normal_(linear.weight, std=_INITIAL_STD)
            head = path if target.view is spec.head.weight else head
    for name, target in weights.targets.items():
        path, _, leaf = name.rpartition(".")
        if getattr(owner := _module(root, path), leaf, None) is None:
            is_scale = not leaf.endswith(("weight", "bias"))
            value = target.noise.mean if target.noise and is_scale else leaf == "weight"
            owner.register_parameter(leaf, nn.Parameter(torch.full(target.shape, float(value))))
    assert embedding is not None
    return embedding, head


def _module(root: nn.Module, path: str) -> nn.Module:
    """The module at `path`, which is created empty if it is missing. Numbered modules go into a `ModuleList`."""
    parts, module = path.split(".") if path else [], root
    for part, following in zip(parts, [*parts[1:], ""], strict=False):
        if part not in dict(module.named_children()):
            module.add_module(part, nn.ModuleList() if following.isdigit() else nn.Module())
        module = module.get_submodule(part)
    return module


def _attach(root: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    _module(root, parent).add_module(name, module)


def refuse_skipped_work(root: nn.Module, weights: Iterable[str]) -> None:
    """The modules that hold these weights are never called, so whatever a call would add to them is refused."""
    holders = {name.partition(".")[0] for name in weights}
    for name, module in root.named_modules():
        if name.partition(".")[0] not in holders:  # the root is called, and so may be a subclass's own modules
            continue
        attributes, kind = vars(module), type(module)
        if any(attributes[table] for table in _HOOK_TABLES):
            problem, remedy = "a hook", "Hooks on the model itself and on its parameters work"
        elif "forward" in attributes or not (kind.forward in _KNOWN_FORWARDS or kind.__module__.startswith("peft.")):
            problem, remedy = "a forward of its own", "Change its parameters instead, or use LoRA"
        elif isinstance(module, nn.Dropout) and module.p and module.training:
            problem, remedy = "dropout", "Set lora_dropout=0"
        else:
            continue
        raise ConfigError(
            f"{name} has {problem}, which would never run: a TrainableModel gives its weights to the engine's kernels "
            f"and does not call its modules. {remedy}."
        )


def build_spec(root: nn.Module, family: Model, dtype: torch.dtype, device: torch.device) -> LoopSpec:
    """Copies the current weights as `update_weights` would write them, but under autograd."""

    def allocate(shape: tuple[int, ...], stored_dtype: torch.dtype) -> Tensor:
        buffer = torch.empty(shape, dtype=dtype if dtype == torch.float64 else stored_dtype, device=device)
        return buffers.setdefault(buffer.untyped_storage().data_ptr(), buffer)

    buffers: dict[int, Tensor] = {}
    spec = family.build(weights := WeightMap(allocate, dtype))
    missing = dict(weights.targets)
    for name, weight in merged_weights(root):
        if (target := missing.pop(name, None)) is not None:  # a subclass may have more, such as a value head
            if weight.shape != target.shape:
                raise CheckpointError(
                    f"the parameter {name} has shape {list(weight.shape)}, and the model needs {list(target.shape)}. "
                    "Weights must be whole, not sharded or resized."
                )
            _Store.apply(buffers[target.view.untyped_storage().data_ptr()], weight, target)  # type: ignore[no-untyped-call]
    if missing:
        raise CheckpointError(f"the model has lost the parameters {some(missing)}")
    return spec


class _Store(torch.autograd.Function):
    """Writes a weight into its part of a buffer. Autograd's own rule would copy the whole gradient for each part."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, weight: Tensor, target: Target) -> Tensor:
        target.store(weight)
        ctx.mark_dirty(buffer)
        # The view itself would keep the buffer alive.
        ctx.part = target.view.shape, target.view.stride(), target.view.storage_offset()
        ctx.shape, ctx.order, ctx.dtype, ctx.device = weight.shape, target.order, weight.dtype, weight.device
        return buffer

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Parts do not overlap, so the earlier writes can take the buffer's gradient as it is."""
        if not ctx.needs_input_grad[1]:
            return gradient, None, None
        (shape, strides, offset), gradient = ctx.part, gradient.contiguous()
        part = gradient.as_strided(shape, strides, gradient.storage_offset() + offset)
        rows = part.to(ctx.device, ctx.dtype, copy=True, memory_format=torch.contiguous_format).view(ctx.shape)
        return gradient, rows if ctx.order is None else rows[ctx.order.argsort()], None
