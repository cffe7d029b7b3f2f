import shutil
from itertools import product

import pytest
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

from loopserve import LLM, SamplingParams
from tests.checkpoints import DEMO, write_tiny_llama
from tests.conftest import SMALL
from tests.doubles import SimulatedGpu
from tests.server.harness import SUM, WORKING, Brake, events, joined, until

LONG = {"prompt": SUM, "max_tokens": 40, "ignore_eos": True, "temperature": 0, "return_token_ids": True}


@pytest.fixture
def card():
    return SimulatedGpu()


@pytest.fixture
def server(serve, card, tmp_path):
    shutil.copytree(DEMO, tmp_path / "root" / "same")
    return serve(device=card, enable_control=True, weights_root=tmp_path / "root")


@pytest.fixture(scope="module")
def undisturbed():
    """The sample that `LONG` asks for."""
    with LLM("demo", device="cpu", **SMALL) as llm:
        return llm.generate(SUM, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True))[0].outputs[0]


def under_way(server, body=LONG):
    """A stream that has its first token, and the brake that keeps it from finishing."""
    before, brake = server.metrics()["prompt_tokens_total"], Brake(server.engine)
    stream = server.later("/v1/completions", body | {"stream": True})
    until(lambda: server.metrics()["prompt_tokens_total"] > before)
    return stream, brake


@pytest.mark.parametrize(
    ("stop", "start", "frees"),
    [
        ("/suspend?mode=persist", "/wake_up", False),
        ("/suspend?mode=offload", "/wake_up", True),
        ("/suspend?mode=offload&keep_graphs=false", "/wake_up", True),
        ("/suspend?mode=recompute", "/wake_up", True),
        ("/sleep?level=0&mode=keep", "/wake_up", False),
        ("/sleep?level=1&mode=keep", "/wake_up?tags=weights&tags=kv_cache", True),
        ("/pause?mode=keep", "/resume", False),
    ],
)
def test_streams_carry_on_and_arrivals_wait(server, card, undisturbed, stop, start, frees):
    state = "is_paused" if start == "/resume" else "is_sleeping"
    stream, brake = under_way(server)
    for _ in range(2):
        server.control(stop)
        assert (card.used == 0, len(card.queued), len(server.engine.scheduler.in_flight)) == (frees, 0, 0)
    brake.release()
    ticks, arrival = server.engine.stats().ticks, server.later("/v1/completions", LONG)
    until(lambda: server.thread.held_samples == 1)
    assert (server.get(f"/{state}").json, server.get("/health").status) == ({state: True}, 200)
    assert server.metrics()["engine_on_hold"] == 1
    assert server.engine.stats().ticks == ticks and not stream.done()
    for _ in range(2):
        server.control(start)
        assert server.get(f"/{state}").json == {state: False}
    for field in ("token_ids", "exit_depths", "text"):
        assert joined(events(stream.result().data), field) == getattr(undisturbed, field)
        assert arrival.result().json["choices"][0][field] == getattr(undisturbed, field)


@pytest.mark.parametrize("stop", ["/sleep", "/pause"])
def test_by_default_open_requests_are_aborted(server, stop):
    stream, _ = under_way(server)
    server.control(stop)
    chunks = events(stream.result().data)
    assert chunks[-1]["choices"][0]["finish_reason"] == "abort"
    assert 0 < len(joined(chunks, "token_ids")) < 40
    server.wait_until_idle()


@pytest.mark.parametrize(("stop", "start"), [("/sleep", "/wake_up"), ("/pause", "/resume")])
def test_wait_lets_open_requests_finish_and_holds_new_ones(server, stop, start):
    stream, brake = under_way(server)
    stopping = server.later(f"{stop}?mode=wait")
    until(lambda: not server.thread.admitting)
    arrival = server.later("/v1/completions", LONG)
    until(lambda: server.thread.held_samples == 1)
    assert not stopping.done()
    brake.release()
    assert stopping.result().status == 200
    assert len(joined(events(stream.result().data), "token_ids")) == 40
    assert (server.thread.stats.slots_used, server.thread.held_samples) == (0, 1)
    server.control(start)
    assert arrival.result().json["choices"][0]["finish_reason"] == "length"


def test_a_refused_transition_costs_no_request(server):
    stream, brake = under_way(server)
    server.control("/suspend?mode=offload")
    for path in ("/sleep?level=2", "/suspend?mode=persist", "/pause?mode=wait"):
        assert server.post(path).status == 409
    for path, param in (("/sleep?level=3", "level"), ("/sleep?mod=keep", "mod"), ("/wake_up?tags=x", "tags")):
        assert server.post(path).error["param"] == param
    assert "query string" in server.post("/pause", {"mode": "keep"}).error["message"]
    brake.release()
    server.control("/wake_up")
    assert len(joined(events(stream.result().data), "token_ids")) == 40


def test_every_call_is_safe_after_every_other(server):
    calls = ["/sleep?level=0", "/sleep?mode=wait", "/sleep?level=2", "/suspend", "/wake_up?tags=kv_cache", "/wake_up"]
    calls += ["/pause", "/resume", "/reset_prefix_cache"]
    for pair in product(calls, repeat=2):
        assert {server.post(path).status for path in pair} <= {200, 409}
        server.control("/update_weights_from_disk", {"model_path": "same"})
        server.control("/wake_up")
        server.control("/resume")
        assert server.complete(SUM, max_tokens=1).choices[0].text == WORKING[0], pair


def test_a_wake_without_memory_can_be_tried_again(server, card):
    server.control("/sleep")
    size, card.size = card.size, 0
    refused = server.post("/wake_up")
    assert refused.status == 503 and "memory" in refused.error["message"]
    assert (server.get("/is_sleeping").json, server.get("/health").status) == ({"is_sleeping": True}, 200)
    card.size = size
    server.control("/wake_up")
    assert server.complete(SUM).choices[0].text == WORKING


def test_the_prefix_cache_is_emptied_when_asked(server):
    for path, cached in (("/reset_prefix_cache", 0), ("/pause", 0), ("/pause?clear_cache=false", 9)):
        server.complete(SUM)
        server.control(path)
        server.control("/resume")
        assert server.complete(SUM).usage.prompt_tokens_details.cached_tokens == cached


def test_a_trainer_sleeps_writes_weights_and_wakes(serve, make_llm, tiny_llama, tmp_path):
    trained = write_tiny_llama(tmp_path / "step-1", seed=1)
    expected = make_llm(trained).generate(SUM, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True))
    server = serve(tiny_llama, "simulated", enable_control=True, weights_root=tmp_path)
    before = server.control("/v1/completions", LONG)["choices"][0]
    server.control("/sleep?level=2")
    assert server.control("/wake_up?tags=weights") == {"is_sleeping": True, "status": "sleeping", "tags": ["weights"]}
    assert server.control("/update_weights_from_disk", {"model_path": str(trained)})["weight_version"] == 1
    assert server.control("/wake_up?tags=kv_cache") == {"is_sleeping": False, "status": "awake", "tags": ["kv_cache"]}
    after = server.control("/v1/completions", LONG)["choices"][0]
    assert after["token_ids"] == expected[0].outputs[0].token_ids != before["token_ids"]
    assert after["weight_versions"] == [{"version": 1, "start": 0, "end": 40}]


def test_discarded_weights_must_be_written_before_any_answer(server):
    server.control("/sleep?level=2")
    server.control("/wake_up")
    refused = server.post("/v1/completions", LONG)
    assert refused.status == 503 and "weights are incomplete" in refused.error["message"]
    server.control("/update_weights_from_disk", {"model_path": "same"})
    assert server.complete(SUM).choices[0].text == WORKING


def test_an_update_says_when_weights_are_still_missing(server, tmp_path):
    (tmp_path / "root" / "part").mkdir()
    name, tensor = load_file(DEMO / "model.safetensors").popitem()
    save_file({name: tensor}, tmp_path / "root" / "part" / "model.safetensors")
    stream, brake = under_way(server)
    assert server.control("/update_weights_from_disk", {"model_path": "part"})["weights_complete"]
    server.control("/sleep?level=2&mode=keep")
    brake.release()
    server.control("/wake_up")
    assert not server.control("/update_weights_from_disk", {"model_path": "part"})["weights_complete"]
    assert server.post("/v1/completions", LONG).status == 503 and not stream.done()
    assert server.control("/update_weights_from_disk", {"model_path": "same"})["weights_complete"]
    assert joined(events(stream.result().data), "text").startswith(WORKING)


def test_the_other_options_of_vllm_and_sglang(server):
    server.control("/reset_prefix_cache?reset_running_requests=false&reset_external=false")
    assert server.post("/reset_prefix_cache?reset_running_requests=true").error["param"] == "reset_running_requests"
    assert server.post("/reset_prefix_cache", {"reset_running_requests": True}).status == 400
    defaults = dict.fromkeys(["is_async", "torch_empty_cache", "keep_pause", "recapture_cuda_graph"], False)
    server.control("/update_weights_from_disk", {"model_path": "same", "token_step": 0} | defaults)
    stream, brake = under_way(server)
    pausing = server.later("/pause?wait_for_inflight_requests=true")
    until(lambda: not server.thread.admitting or pausing.done())
    brake.release()
    assert pausing.result().status == 200 and len(joined(events(stream.result().data), "token_ids")) == 40


@pytest.mark.parametrize("aborts", [False, True])
def test_an_update_under_an_open_stream(server, aborts):
    stream, brake = under_way(server)
    server.control("/update_weights_from_disk", {"model_path": "same", "abort_all_requests": aborts})
    brake.release()
    (last,) = events(stream.result().data)[-1]["choices"]
    versions = [span["version"] for span in last["weight_versions"]]
    assert (last["finish_reason"], versions) == (("abort", [0]) if aborts else ("length", [0, 1]))


def test_weights_are_read_only_below_the_root(serve, server, tmp_path):
    root, outside = tmp_path / "root", shutil.copytree(DEMO, tmp_path / "root-2")
    (root / "link").symlink_to(outside)
    (root / "inner").mkdir()
    (root / "inner" / "model.safetensors").symlink_to(outside / "model.safetensors")
    (root / "pickle").mkdir()
    (root / "pickle" / "pytorch_model.bin").write_bytes(b"")
    write_tiny_llama(root / "other")
    refusals = {403: [str(outside), "../root-2", "link", "inner", "../none"], 400: ["none", "pickle", "other", "\0"]}
    for status, paths in refusals.items():
        for path in paths:
            answer = server.post("/update_weights_from_disk", {"model_path": path})
            assert (answer.status, answer.error["param"]) == (status, "model_path"), path
    assert server.engine.stats().weight_version == 0
    rootless = serve(enable_control=True).post("/update_weights_from_disk", {"model_path": str(root / "same")})
    assert rootless.status == 403 and "--weights-root" in rootless.error["message"]


@pytest.mark.parametrize("fields", [{}, {"keep_kv": False}, {"keep_kv": True}], ids=str)
def test_an_update_rebuilds_the_kv_of_open_requests_unless_it_is_kept(server, fields):
    stream, brake = under_way(server)
    server.control("/pause?mode=keep")
    server.control("/update_weights_from_disk", {"model_path": "same", **fields})
    stats = server.thread.call(server.engine.stats).result()
    assert (stats.slots_used, stats.waiting) == ((1, 0) if fields.get("keep_kv") else (0, 1))
    brake.release()
    server.control("/resume")
    assert joined(events(stream.result().data), "text").startswith(WORKING)


def test_a_pause_cannot_both_wait_and_keep(server):
    assert server.post("/pause?mode=keep&wait_for_inflight_requests=true").error["param"] == "mode"
    assert server.thread.stepping


def test_the_calls_of_prime_rl(serve, make_llm, tiny_llama, tmp_path, monkeypatch):
    """Its folder has shards, their index and a marker, and no config."""
    trained = write_tiny_llama(tmp_path / "trained", seed=1)
    (folder := tmp_path / "outputs" / "step_1").mkdir(parents=True)
    save_torch_state_dict(load_file(trained / "model.safetensors"), folder, max_shard_size="50KB")
    (folder / "STABLE").touch()
    assert (folder / "model.safetensors.index.json").exists()
    monkeypatch.chdir(tmp_path)
    server = serve(tiny_llama, enable_control=True, weights_root=tmp_path / "outputs")

    server.control("/pause?mode=keep&clear_cache=false")
    assert server.control("/update_weights", {"weight_dir": "outputs/step_1", "weight_version": 7})["success"]
    server.control("/resume")
    settings = {"temperature": 0, "max_tokens": 8, "top_k": -1, "min_p": 0.0, "skip_special_tokens": False}
    sent = settings | {"logprobs": 1, "return_token_ids": True, "routed_experts_prompt_start": 2}
    answer = server.control("/inference/v1/generate", {"token_ids": [5, 6, 7], "sampling_params": sent})
    (wanted,) = make_llm(trained).generate([[5, 6, 7]], SamplingParams(**settings))
    assert answer["choices"][0]["token_ids"] == wanted.outputs[0].token_ids

    (pickled := tmp_path / "outputs" / "pickled").mkdir()
    (pickled / "pytorch_model.bin").touch()
    for body, status, cause in [
        ({"weight_dir": str(trained)}, 403, "weight_dir, or a link in it, leads out"),
        ({"weight_dir": str(pickled)}, 400, "a pickle can run code"),
        ({"weight_dir": "outputs/step_2"}, 400, "weight_dir is not a folder"),
        ({"weight_dir": None}, 400, "weight_dir"),
        ({"update_info": {"names": []}}, 400, "NCCL"),
    ]:
        refused = server.post("/update_weights", body)
        assert refused.status == status and cause in refused.error["message"], body
    assert server.engine.stats().weight_version == 1


def test_without_control_an_update_is_refused_and_not_missing(demo):
    refused = demo.post("/update_weights", {"weight_dir": "step_1"})
    assert refused.status == 403 and "--enable-control" in refused.error["message"]
