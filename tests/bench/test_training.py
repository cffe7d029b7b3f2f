import pytest

from loopserve import LLM
from loopserve.bench.suites import measure, prepared


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_step_trains_and_hands_the_weights_back(monkeypatch, device):
    versions, generate = [], LLM.generate

    def watch(llm, *arguments):
        outputs = generate(llm, *arguments)
        versions.append(llm.engine.stats().weight_version)
        return outputs

    monkeypatch.setattr(LLM, "generate", watch)
    options = {"model": "demo", "device": device, "max_num_seqs": 4, "max_num_batched_tokens": 12}
    with prepared(options | {"kv_cache_memory_bytes": 2**24}, "cpu", [], [], 1) as (setup, _):
        rows = list(measure("training", setup))
    assert versions == [1, 2]
    assert [row["longest"] for row in rows] == [16, 64]
    assert all(0 < row["share_handing_over"] < 1 for row in rows)
    if device == "cuda":
        assert [row["share_equal"] for row in rows] == [1, 1]
        assert all(row["gib_per_1024_tokens"] > 0 for row in rows)
