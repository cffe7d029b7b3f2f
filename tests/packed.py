"""Tiny packed checkpoints with random codes, which are written without any library."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from loopserve.checkpoint import read_config
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config
from loopserve.models.loading import open_checkpoint
from tests.families import write_family

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
"""Each of two tensor ranks then has whole groups."""


def _bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def modelopt_nvfp4(outputs, inputs):
    """Each tensor has its own whole-tensor scale, so the parts of a fused matrix differ."""
    return {
        "weight": _bytes(outputs, inputs // 2),
        "weight_scale": (64 + 384 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn),
        "weight_scale_2": (1 + torch.rand(())) / 1200 / inputs**0.5,
        "input_scale": torch.tensor(3.0),
    }


def nvfp4(outputs, inputs):
    codes, scales, whole, _ = modelopt_nvfp4(outputs, inputs).values()
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / whole[None]}


def mxfp8(outputs, inputs):
    exponents = torch.randint(116, 119, (outputs, inputs // 32), dtype=torch.uint8)
    return {"weight": (64 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn), "weight_scale": exponents}


def int4(outputs, inputs, group=32):
    return {
        "weight_packed": _bytes(outputs, inputs // 2).view(torch.int32),
        "weight_scale": ((1 + torch.rand(outputs, inputs // group)) / 8 / inputs**0.5).bfloat16(),
        "weight_shape": torch.tensor([outputs, inputs]),
    }


def int4_with_zero_points(outputs, inputs):
    zero_points = _bytes(outputs // 8, inputs // 128 * 4) & 0x11 ^ 0x99  # 8 or 9
    return int4(outputs, inputs, 128) | {"weight_zero_point": zero_points.view(torch.int32)}


_WEIGHTS = {
    nvfp4: ("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
    mxfp8: ("mxfp8-quantized", {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}),
    int4: ("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}),
    int4_with_zero_points: (
        "pack-quantized",
        {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": False},
    ),
}
FORMATS = {  # how each module is stored, by the first of these texts that is in its name. None is not quantised.
    "modelopt": {"lm_head": None, "": modelopt_nvfp4},
    **{write.__name__: {"lm_head": None, "": write} for write in _WEIGHTS},
    "mixed": {"1.mlp": None, "o_proj": mxfp8, "down_proj": int4_with_zero_points, "mlp": int4, "": nvfp4},
}


def settings(writers):
    """The `quantization_config` of a checkpoint in these formats."""
    if modelopt_nvfp4 in writers:
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    groups = {
        write.__name__: {"targets": ["Linear"], "format": stored_as, "weights": weights}
        for write, (stored_as, weights) in _WEIGHTS.items()
        if write in writers
    }
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


def write_packed(folder, formats, family="nanbeige", seed=0):
    """`formats` is a name in `FORMATS`, or a mapping like those."""
    folder.mkdir()
    write_family(family, folder, **({"n_embd": 128, "intermediate_size": 256} if family == "huginn" else SIZES))
    formats = FORMATS[formats] if isinstance(formats, str) else formats
    tensors, config, matrices = load_file(folder / "model.safetensors"), dict(read_config(folder)), []
    model_from_config(config).build(WeightMap(on_meta, torch.float32, packing_of=matrices.append))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for name in dict.fromkeys(matrices):
            if write := next(write for part, write in formats.items() if part in name):
                stored = write(*tensors.pop(name).shape)
                tensors |= {name.removesuffix("weight") + ending: tensor for ending, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings(formats.values())}))
    return folder


def widened(packed):
    """A copy of the checkpoint in float32, beside it."""
    folder = shutil.copytree(packed, packed.with_name(f"{packed.name}-widened"))
    config, files = open_checkpoint(packed, read_config(packed))
    save_file({name: tensor.contiguous() for name, tensor in files.read()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
