"""Checkpoints that the compressed-tensors library quantises and writes."""

import shutil

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn


def scheme(preset, targets="Linear", **weights):
    """One of the library's presets, with changes to how it rounds the weights."""
    made = preset_name_to_scheme(preset, [targets])
    made.weights = type(made.weights)(**made.weights.model_dump() | weights)
    return made


@torch.no_grad()
def compress(plain, packed, widened, schemes):
    """Writes `plain` to `packed` with its layers quantised, and to `widened` as the library rounds them."""
    tensors, model = load_file(plain / "model.safetensors"), nn.Module()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parent, (*path, last, _) = model, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, linear := nn.Linear(*tensors[name].shape[::-1], bias=False, device="meta"))
        linear.weight = nn.Parameter(tensors.pop(name).float())
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    rounded = {f"{name}.weight": _calibrate(module) for name, module in linears.items()}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    for folder, weights in ((packed, model.state_dict()), (widened, rounded)):
        shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
        save_file(tensors | {name: x.contiguous() for name, x in weights.items()}, folder / "model.safetensors")
    compressor.update_config(packed)


def _calibrate(linear):
    """Sets the scales from each group's range, and returns the rounded weight."""
    if not hasattr(linear, "quantization_scheme"):
        return linear.weight.data
    settings, weight, whole = linear.quantization_scheme.weights, linear.weight.data, None
    if hasattr(linear, "weight_global_scale"):
        whole = linear.weight_global_scale.copy_(generate_gparam(*weight.aminmax()))
    groups = weight.unflatten(1, (linear.weight_scale.shape[1], -1))
    scales, zero_points = calculate_qparams(*groups.aminmax(dim=2), settings, whole)
    linear.weight_scale.copy_(scales)
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zero_points)
    return fake_quantize(weight, scales, zero_points, settings, global_scale=whole)
