"""Reading NVFP4, MXFP8 and int4 checkpoints. The oracle is the compressed-tensors library."""

import importlib
import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError
from loopserve.checkpoint import read_config
from loopserve.ops.packed import PackedMatrix
from loopserve.training import TrainableModel
from tests.driving import assert_same
from tests.families import write_family
from tests.models.oracles import GREEDY
from tests.models.test_fp8 import read
from tests.models.test_saved_forms import edit_config, edit_tensors
from tests.packed import SIZES, int4, modelopt_nvfp4, mxfp8, nvfp4, widened, write_packed

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def library():
    if not os.environ.get("CI"):
        pytest.importorskip("compressed_tensors")
    return importlib.import_module("tests.compressed")


def packed_matrices(llm):
    spec = llm.engine.worker.spec
    return [isinstance(each.weight, PackedMatrix) for each in (*spec.loop_linears, *spec.outer_linears)]


def assert_same_model(llm, other):
    assert_same(*(each.generate("hello there", GREEDY)[0] for each in (llm, other)))


SCHEMES = {  # the library's presets, the modules that each is for, and changes to it
    "NVFP4": [("NVFP4", "Linear", {})],
    "MXFP8": [("MXFP8", "Linear", {})],
    "int4": [("W4A16", "Linear", {"actorder": "weight"})],
    "int4 in small groups": [("W4A16", "Linear", {"group_size": 16})],
    "int4 with zero points": [("W4A16_ASYM", "Linear", {"group_size": 32})],
    "int4 by channel": [("W4A16_ASYM", "Linear", {"strategy": "channel", "group_size": None})],
    "mixed": [
        ("NVFP4A16", "re:.*0.self_attn", {}),
        ("MXFP8A16", "re:.*1.self_attn", {}),
        ("W4A16_ASYM", "re:.*(gate|up)_proj", {}),
        ("W4A16", "re:.*0.mlp.down_proj", {"group_size": 32}),
        ("FP8_DYNAMIC", "re:.*1.mlp.down_proj", {}),
    ],
}


@pytest.mark.parametrize("name", SCHEMES)
def test_what_the_library_writes_runs_packed_as_the_weights_that_it_stands_for(make_llm, library, tmp_path, name):
    plain, packed, twin = (tmp_path / folder for folder in ("plain", "packed", "widened"))
    plain.mkdir()
    schemes = [library.scheme(preset, targets, **changes) for preset, targets, changes in SCHEMES[name]]
    library.compress(write_family("qwen2", plain, **SIZES), packed, twin, schemes)
    torch.testing.assert_close(read(packed), read(twin), rtol=1e-6, atol=0)
    llm = make_llm(packed)
    assert packed_matrices(llm) == [True] * 7 + [name != "mixed"]
    assert_same_model(llm, make_llm(twin))


@pytest.mark.parametrize("config_file", ["config.json", "hf_quant_config.json"])
def test_modelopts_layouts_read_as_the_library_converts_them(library, tmp_path, config_file):
    from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter

    folder = write_packed(tmp_path / "modelopt", {"lm_head": None, "mlp": mxfp8, "": modelopt_nvfp4})
    converted = write_packed(tmp_path / "converted", {"mlp": mxfp8, "": nvfp4})
    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    layers = {module: {"quant_algo": "MXFP8" if "mlp" in module else "NVFP4"} for module in modules}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if config_file == "config.json":
        edit_config(folder, quantization_config={"quant_method": "modelopt", **settings})
    else:
        edit_config(folder, quantization_config=None)
        (folder / config_file).write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}))
    save_file(ModelOptConverter(settings).process(tensors), converted / "model.safetensors")
    assert f"{DOWN.replace('mlp.down', 'self_attn.o')}.weight_global_scale" in tensors
    torch.testing.assert_close(read(folder), read(converted), rtol=1e-6, atol=0)


@pytest.mark.parametrize("family", ["dory", "hrm_text", "huginn", "granite"])
def test_other_families_fuse_and_reorder_packed_rows(make_llm, tmp_path, family):
    folder = write_packed(tmp_path / "packed", "modelopt", family)
    llm = make_llm(folder)
    assert all(packed_matrices(llm))
    assert_same_model(llm, make_llm(widened(folder)))


def test_a_fused_matrix_whose_parts_differ_in_format_is_widened_with_a_warning(make_llm, tmp_path, caplog):
    folder = write_packed(tmp_path / "packed", {"0.self_attn.v_proj": int4, "": nvfp4})
    llm = make_llm(folder)
    assert packed_matrices(llm) == [False] + [True] * 7
    assert "widened" in caplog.text and "0.self_attn.k_proj" in caplog.text
    assert_same_model(llm, make_llm(widened(folder)))


def test_int8_rounds_only_the_layers_that_are_not_packed(make_llm, tmp_path):
    folder = write_packed(tmp_path / "packed", {"mlp": None, "lm_head": None, "": nvfp4})
    spec = make_llm(folder, quantization="int8").engine.worker.spec
    assert [each.weight.format.bits for each in spec.loop_linears] == [4, 4, 8, 8] * 2


@pytest.mark.parametrize("formats", ["modelopt", "mxfp8", "int4", "int4_with_zero_points"])
def test_random_weights_are_packed_as_the_config_says(make_llm, tmp_path, formats):
    folder = write_packed(tmp_path / "packed", formats)
    edit_config(folder, quantization_config=read_config(folder)["quantization_config"] | {"ignore": ["*.1.mlp.*"]})
    llm = make_llm(folder, load_format="dummy")
    assert packed_matrices(llm) == [True] * 6 + [False] * 2
    spec, real = llm.engine.worker.spec, make_llm(folder).engine.worker.spec
    assert isinstance(spec.head.weight, torch.Tensor)
    assert spec.loop_linears[0].weight.format == real.loop_linears[0].weight.format
    assert float(spec.loop_linears[0].rows(0, 128).std()) == pytest.approx(128**-0.5, rel=0.15)


def test_an_adapter_is_merged_into_the_matrices_that_it_changes_and_the_rest_stay_packed(make_llm, tmp_path, caplog):
    base, adapter = write_packed(tmp_path / "packed", "int4"), tmp_path / "adapter"
    adapter.mkdir()
    down, up = torch.randn(2, 256) / 8, torch.randn(128, 2) / 8
    tensors = {f"base_model.model.{DOWN}.lora_{side}.weight": x for side, x in zip("AB", (down, up), strict=True)}
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": [DOWN]}))
    llm, merged = make_llm(adapter), widened(base)
    assert packed_matrices(llm) == [True] * 3 + [False] + [True] * 4
    assert f"widened to merge it: {DOWN}.weight" in caplog.text
    edit_tensors(merged, lambda tensors: tensors | {f"{DOWN}.weight": tensors[f"{DOWN}.weight"] + up @ down})
    assert_same_model(llm, make_llm(merged))
    with pytest.raises(CheckpointError, match=f"holds {DOWN}.weight as int4.*start a new engine"):
        make_llm(base).engine.update_weights(adapter)


def test_the_trainer_widens_the_weights_and_saves_a_plain_checkpoint(make_llm, tmp_path):
    folder = write_packed(tmp_path / "packed", "modelopt")
    settings = read_config(folder)["quantization_config"]
    edit_config(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    model = TrainableModel.from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    assert read_config(tmp_path / "saved").get("quantization_config") is None
    torch.testing.assert_close(read(tmp_path / "saved"), read(folder), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="as NVFP4, and does not round other weights"):
        make_llm(folder).engine.update_weights(model)


def e4m3(value, *shape):
    return torch.full(shape, value).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("formats", "changes", "cause"),
    [
        ("modelopt", {"weight_scale_2": None}, "needs .*weight_scale_2, which the checkpoint lacks"),
        ("modelopt", {"weight_scale_2": torch.tensor(torch.inf)}, "weight_scale_2' holds NaN or infinity"),
        ("modelopt", {"weight_scale": e4m3(-1.0, 128, 16)}, "negative"),
        ("modelopt", {"weight_scale": e4m3(1.0, 128, 8)}, r"has shape \[128, 8\].* needs \[128, 16\]"),
        ("modelopt", {"weight_scale": torch.ones(128, 8, dtype=torch.uint8)}, "is U8, but NVFP4 needs F8_E4M3"),
        ("modelopt", {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale"),
        ("nvfp4", {"weight_global_scale": torch.zeros(1)}, "holds zero"),
        ("nvfp4", {"weight": torch.ones(128, 256)}, "has both"),
        ("mxfp8", {"weight": e4m3(torch.nan, 128, 256)}, "weight' holds NaN"),
        ("mxfp8", {"weight_scale": torch.full((128, 8), 255, dtype=torch.uint8)}, "weight_scale' holds NaN"),
        ("int4", {"weight_g_idx": torch.zeros(256, dtype=torch.int32)}, "activation order"),
        ("int4", {"weight_zero_point": torch.zeros(16, 8, dtype=torch.int32)}, "weight_zero_point"),
        ("int4", {"weight_packed": torch.zeros(128, 128, dtype=torch.uint8)}, "NVFP4, which .* does not state"),
        ("int4_with_zero_points", {"weight_zero_point": None}, "needs .*weight_zero_point"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, formats, changes, cause):
    folder, changes = write_packed(tmp_path / "packed", formats), {f"{DOWN}.{end}": x for end, x in changes.items()}
    edit_tensors(folder, lambda tensors: {name: x for name, x in (tensors | changes).items() if x is not None})
    with pytest.raises(CheckpointError, match=cause):
        read(folder)


def test_modelopts_own_file_is_named_when_it_is_missing_or_malformed(tmp_path):
    folder = write_packed(tmp_path / "packed", "modelopt")
    edit_config(folder, quantization_config=None)
    with pytest.raises(CheckpointError, match=r"stored as NVFP4.* from hf_quant_config\.json"):
        read(folder)
    for stated in ([], {"quantized_layers": ["a"]}, {"quantized_layers": {"a": 4}}):
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
        with pytest.raises(CheckpointError, match=r"hf_quant_config\.json must be an object"):
            read(folder)
