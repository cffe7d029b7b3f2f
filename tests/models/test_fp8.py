"""FP8 checkpoints. The oracle is a plain checkpoint of the weights that they stand for, worked out block by block."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError
from loopserve.checkpoint import read_config
from loopserve.models.loading import open_checkpoint
from loopserve.training import TrainableModel
from tests.checkpoints import DEMO, write_tiny_llama
from tests.models.oracles import GREEDY
from tests.models.test_lora import DOWN, Adapter
from tests.models.test_saved_forms import edit_config, edit_tensors

WEIGHT, SCALE, ALL = DOWN + ".weight", DOWN + ".weight_scale_inv", 10**6
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(stored_as="float-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


FORMS = {  # the settings, the scale's name, the block, and the scale's shape if it is not a matrix
    "channel": (compressed(), "weight_scale", (1, ALL), None),
    "static": (compressed("naive-quantized", strategy="tensor"), "weight_scale", (ALL, ALL), (1,)),
    "compressed blocks": (compressed(strategy="block", block_structure=[32, 64]), "weight_scale", (32, 64), None),
    "blocks": (BLOCKS, "weight_scale_inv", (128, 128), None),
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", (ALL, ALL), ()),
}


def quantise(plain, folder, form="blocks"):
    """Writes an FP8 copy of `plain` to `folder`, and rounds the weights in `plain` to match."""
    settings, scale_name, (rows, columns), shape = FORMS[form]
    edit_config(shutil.copytree(plain, folder), quantization_config=settings)
    wide = {name: tensor.float() for name, tensor in load_file(plain / "model.safetensors").items()}
    stored, generator = dict(wide), torch.Generator().manual_seed(0)
    for name in (name for name in wide if name.endswith("_proj.weight")):
        weight, module = wide[name], name.removesuffix("weight")
        narrow = stored[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        tops, lefts = range(0, weight.shape[0], rows), range(0, weight.shape[1], columns)
        scale = ((1 + torch.rand(len(tops), len(lefts), generator=generator)) / 100).bfloat16()
        for i, top in enumerate(tops):
            for j, left in enumerate(lefts):
                block = slice(top, top + rows), slice(left, left + columns)
                narrow[block] = (weight[block] / scale[i, j].item()).to(narrow.dtype)
                weight[block] = narrow[block].float() * scale[i, j].item()
        stored[module + scale_name] = scale if shape is None else scale.reshape(shape)
        if shape is not None:
            stored |= {module + "input_scale": torch.tensor(3.0), "model.layers.0.self_attn.k_scale": torch.tensor(5.0)}
    save_file(stored, folder / "model.safetensors")
    save_file(wide, plain / "model.safetensors")
    return folder


@pytest.fixture
def plain(tmp_path):
    return write_tiny_llama(tmp_path / "plain")


@pytest.fixture
def fp8(plain, tmp_path):
    return quantise(plain, tmp_path / "fp8")


def read(folder):
    return dict(open_checkpoint(folder, read_config(folder))[1].read())


def result(llm):
    (output,) = llm.generate("hello there", GREEDY)[0].outputs
    return output.token_ids, output.token_logprobs


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_weights_that_it_stands_for(plain, tmp_path, form):
    torch.testing.assert_close(read(quantise(plain, tmp_path / "fp8", form)), read(plain), rtol=0, atol=0)


def test_a_scale_may_be_in_a_later_shard_and_names_may_be_bare(plain, fp8):
    tensors = {name.removeprefix("model."): x for name, x in load_file(fp8 / "model.safetensors").items()}
    (fp8 / "model.safetensors").unlink()
    shards = {name: f"{int('scale' in name)}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, fp8 / shard)
    (fp8 / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.testing.assert_close(read(fp8), read(plain), rtol=0, atol=0)


def test_the_engine_loads_it_and_takes_it_as_an_update(make_llm, plain, fp8, tmp_path):
    wanted, other = result(make_llm(plain)), make_llm(write_tiny_llama(tmp_path / "other", seed=1))
    assert result(make_llm(fp8)) == wanted != result(other)
    (fp8 / "config.json").unlink()
    other.engine.update_weights(fp8)
    assert result(other) == wanted


def test_an_update_by_name_is_refused(make_llm, plain, fp8):
    llm, tensors = make_llm(plain), load_file(fp8 / "model.safetensors")
    for names in ([WEIGHT], [WEIGHT, SCALE], [SCALE, WEIGHT]):
        with pytest.raises(CheckpointError, match="Pass the folder of the quantised checkpoint"):
            llm.engine.update_weights({name: tensors[name] for name in names})
    assert llm.engine.stats().weight_version == 0


def test_an_adapter_is_merged_into_the_widened_base(tmp_path):
    adapter = Adapter(tmp_path)
    adapter.add(DOWN)
    base = quantise(adapter.base, tmp_path / "fp8")
    wanted = read(adapter.save())
    torch.testing.assert_close(read(adapter.save(base_model_name_or_path=str(base))), wanted, rtol=0, atol=0)


def test_the_trainer_loads_it_and_saves_a_plain_checkpoint(tmp_path):
    plain = shutil.copytree(DEMO, tmp_path / "plain")
    TrainableModel.from_pretrained(quantise(plain, tmp_path / "fp8", "static")).save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in read_config(tmp_path / "saved")
    torch.testing.assert_close(read(tmp_path / "saved"), read(plain), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({SCALE: None}, f"{SCALE}.* has neither"),
        ({DOWN + ".weight_scale": torch.ones(1)}, "has both"),
        ({SCALE: torch.ones(2, 1)}, rf"{SCALE}.* has shape \[2, 1\].* needs \[1, 2\]"),
        ({SCALE: torch.ones(1)}, r"has shape \[1\]"),
        ({SCALE: torch.ones(1, 2, dtype=torch.uint8)}, "MXFP8"),
        ({SCALE: torch.full((1, 2), torch.nan)}, f"{SCALE}.* holds NaN"),
        ({WEIGHT: torch.ones(96, 160)}, f"{SCALE}.* is F32"),
        ({WEIGHT: torch.ones(96, 160, dtype=torch.int8)}, "is I8"),
        ({WEIGHT: torch.ones(96).to(torch.float8_e4m3fn)}, "must be a matrix"),
        ({DOWN + ".weight_zero_point": torch.ones(1)}, "weight_zero_point"),
    ],
)
def test_a_bad_scale_is_refused_by_name(fp8, changes, cause):
    edit_tensors(fp8, lambda tensors: {name: x for name, x in (tensors | changes).items() if x is not None})
    with pytest.raises(CheckpointError, match=cause):
        read(fp8)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"quant_method": name}, f"{name}.*int8") for name in ("awq", "gptq", "bitsandbytes", "mxfp8")),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("int-quantized", type="int"), "int8 weights"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "NVFP4 with group_size=32"),
        (compressed("pack-quantized", type="int"), "int8 weights in the format 'pack-quantized'"),
        (compressed("pack-quantized", type="int", num_bits=4, actorder="group"), "actorder='group'"),
        (compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=8), "group_size=8"),
        (compressed("nvfp4-pack-quantized", num_bits=4), "float4 weights, the strategy 'channel'"),
        (compressed("mxfp4-pack-quantized", num_bits=4), "mxfp4"),
        (compressed(strategy="group"), "strategy 'group'"),
        (compressed(symmetric=False), "zero points"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"config_groups": [1]}, "config_groups"),
        (BLOCKS | {"weight_block_size": [128, 0]}, "weight_block_size"),
        ("fp8", "an object"),
    ],
)
def test_other_quantisation_is_refused_by_name(plain, settings, cause):
    edit_config(plain, quantization_config=settings)
    with pytest.raises(CheckpointError, match=cause):
        read(plain)
