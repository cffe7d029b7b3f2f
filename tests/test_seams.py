"""What the layout promises to someone who adds a setting, a family or an engine."""

import inspect
import json
import shutil
import struct
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import Unpack, get_type_hints

import pytest
import torch
from msgspec import structs

import loopserve
from loopserve import SamplingParams
from loopserve.config import EngineConfig, EngineOptions
from loopserve.engine import Engine
from loopserve.engine.protocol import EngineProtocol
from loopserve.replicas.engine import ReplicatedEngine
from tests.driving import assert_same

NEW_SETTING = '    spice: float = setting(0.25, "How hot.", "X", low=0, high=3, on_device=True)\n'
USE_OF_IT = """
import json, contextlib, io
from loopserve import LLM, SamplingParams
from loopserve.cli import main
from loopserve.server.schemas import CompletionBody

found = {"http": CompletionBody.model_validate({"prompt": "1", "spice": 2}).spice}
try:
    SamplingParams(spice=4)
except ValueError as error:
    found["refusal"] = str(error)
with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
    main(["generate", "--help"])
found["flag"] = "--spice" in text.getvalue() and "How hot." in text.getvalue()
engine = LLM("demo", device="cpu", max_num_seqs=2).engine
engine.add_request("a", "1+1=", SamplingParams(spice=1.5))
engine.step()
engine.suspend("offload")
engine.resume()
found["device"] = max(engine.worker.runner.state.slots.spice.tolist())
print(json.dumps(found))
"""


def test_one_line_gives_a_setting_its_check_its_flag_its_field_and_its_place_on_the_device(tmp_path):
    pytest.importorskip("fastapi")
    params = shutil.copytree(Path(loopserve.__file__).parent, tmp_path / "loopserve") / "sampling_params.py"
    params.write_text(params.read_text().replace("    min_p: ", NEW_SETTING + "    min_p: "))
    result = subprocess.run([sys.executable, "-c", USE_OF_IT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found.pop("refusal").startswith("spice must be")
    assert found == {"http": 2, "flag": True, "device": 1.5}


def test_a_float_is_never_cut_down_to_fit_an_integer_field(make_llm):
    engine = make_llm().engine
    request = engine.prepare_request("a", "1+1=")
    request.group.params.top_k = 2.5
    engine.submit(request)
    with pytest.raises(struct.error, match="integer"):
        engine.step()


def test_editors_see_exactly_the_options_that_the_engine_has():
    declared = {item.name: item.type for item in fields(EngineConfig)[1:]}
    shown = get_type_hints(EngineOptions, localns={"torch": torch})
    assert shown == declared | {"device": str | torch.device, "dtype": str | torch.dtype}
    for kind in (loopserve.LLM, loopserve.AsyncLLM, loopserve.ReplicatedLLM):
        assert inspect.signature(kind).parameters["options"].annotation == Unpack[EngineOptions]


@pytest.mark.parametrize("kind", [Engine, ReplicatedEngine])
def test_every_engine_has_the_protocols_calls_with_its_arguments(kind, monkeypatch):
    monkeypatch.undo()  # the audit's wrappers

    def arguments(member):
        return [(own.name, own.kind, own.default) for own in inspect.signature(member).parameters.values()]

    for name, member in vars(EngineProtocol).items():
        if not name.startswith("_"):
            assert (own := getattr(kind, name)) is not member, f"{name} is only declared"
            assert isinstance(own, property) if isinstance(member, property) else arguments(own) == arguments(member), (
                name
            )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
def test_the_comparison_of_outputs_sees_the_likeliest_tokens(make_llm, name, device):
    llm = make_llm(enable_prefix_caching=False)
    params = SamplingParams(temperature=0, logprobs=2, prompt_logprobs=2)
    first, second = (llm.generate("12+34=", params)[0] for _ in range(2))
    assert_same(first, second, device)
    entries = getattr(second if name == "prompt_logprobs" else second.outputs[0], name)[1]
    token = list(entries)[-1]
    entries[token] = structs.replace(entries[token], logprob=entries[token].logprob - 0.01)
    with pytest.raises(AssertionError):
        assert_same(first, second, device)
