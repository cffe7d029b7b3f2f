"""The weights of a live module, with the LoRA adapters that PEFT has put on it merged in."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from loopserve.checkpoint.lora import with_lora, with_rows
from loopserve.errors import CheckpointError

_Weights = Iterator[tuple[str, Tensor]]


def merged_weights(module: nn.Module) -> _Weights:
    """Each weight under its checkpoint name, as the module's own forward pass would apply it, without dropout.

    A weight that no adapter changes is the parameter itself, and comes once however many names it has. Any other is
    computed when its turn comes, in at least float32, and is differentiable. The module is not changed.
    """
    seen: set[int] = set()
    for name, weight in _walk(module, ""):
        if id(weight) not in seen:
            if isinstance(weight, nn.Parameter):
                seen.add(id(weight))
            yield name, weight


def _walk(module: nn.Module, prefix: str) -> _Weights:
    # Importing peft takes seconds. If it is not imported yet, the module cannot hold an adapter.
    return _walk_peft(module, prefix) if "peft" in sys.modules else _walk_plain(module, prefix)


def _walk_plain(module: nn.Module, prefix: str) -> _Weights:
    for name, weight in module.named_parameters(recurse=False):
        yield prefix + name, weight
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.")


def _walk_peft(module: Any, prefix: str) -> _Weights:
    from peft import PeftMixedModel, PeftModel
    from peft.tuners import lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(module, PeftModel | PeftMixedModel):
        if not isinstance(module.base_model, BaseTuner):  # it learns a prompt, and has no weights to merge
            raise _refusal("the model", type(module.active_peft_config).__name__)
        return _walk(module.base_model, prefix)
    if isinstance(module, BaseTuner):
        return _walk(module.model, prefix)
    if isinstance(module, ModulesToSaveWrapper):
        copies = _active(module, module.modules_to_save)
        return _walk(module.modules_to_save[copies[0]] if copies else module.original_module, prefix)
    if isinstance(module, TrainableTokensWrapper):
        return _walk(module.token_adapter, prefix)
    if not isinstance(module, BaseTunerLayer):
        return _walk_plain(module, prefix)
    kind, owner = type(module), prefix.removesuffix(".")
    if kind not in (lora.Linear, lora.Embedding, TrainableTokensLayer):
        raise _refusal(owner, f"{kind.__module__}.{kind.__name__}")
    if type(module.get_base_layer()).forward not in (nn.Linear.forward, nn.Embedding.forward):  # it may scale, say
        raise _refusal(owner, f"LoRA on {type(module.get_base_layer()).__name__}")
    merge = _merge_rows if kind is TrainableTokensLayer else _merge_lora
    return (
        (name, merge(module, owner, weight) if name == f"{prefix}weight" else weight)
        for name, weight in _walk(module.base_layer, prefix)
    )


def _merge_lora(layer: Any, owner: str, weight: Tensor) -> Tensor:
    """As in PEFT, a layer with merged adapters applies no others, and disabling them takes them out again."""
    if layer.merged:
        adapters, sign = layer.merged_adapters if layer.disable_adapters else [], -1
    else:
        adapters, sign = _active(layer, layer.scaling), 1
    for adapter in adapters:
        magnitude = None
        if layer.use_dora.get(adapter):
            if layer.merged or len(adapters) > 1:
                raise _refusal(owner, "DoRA that is disabled while merged" if layer.merged else "DoRA among several")
            magnitude = layer.lora_magnitude_vector[adapter].weight
        elif adapter in layer.lora_variant:
            raise _refusal(owner, type(layer.lora_variant[adapter]).__name__)
        if layer.lora_bias.get(adapter):
            raise _refusal(owner, "lora_bias=True")
        if embedding := adapter in layer.lora_embedding_A:
            a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        weight = with_lora(weight, a, b, sign * layer.scaling[adapter], magnitude, embedding=embedding)
    return weight


def _merge_rows(layer: Any, owner: str, weight: Tensor) -> Tensor:
    """Writes in the rows that `trainable_token_indices` has trained."""
    if layer.merged and layer.disable_adapters:
        raise _refusal(owner, "trainable_token_indices that are disabled while merged")
    for adapter in [] if layer.merged else _active(layer, layer.trainable_tokens_delta):
        weight = with_rows(weight, layer.token_indices[adapter], layer.trainable_tokens_delta[adapter])
    return weight


def _active(layer: Any, on_layer: Any) -> list[str]:
    return [] if layer.disable_adapters else [adapter for adapter in layer.active_adapters if adapter in on_layer]


def _refusal(owner: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"the adapter of {owner} cannot be merged: {cause} is not supported. "
        "Use LoRA or DoRA on plain, unquantised linear layers and embeddings."
    )
