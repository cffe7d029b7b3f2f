import json
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from loopserve import InvalidRequestError, SamplingParams
from tests.checkpoints import FIXTURES, expected, prompts_and_params
from tests.driving import assert_same, finish
from tests.families import write_family
from tests.models.oracles import assert_matches

HUGINN = FIXTURES / "huginn-random"
STILL = {"hf_overrides": {"init_scale": 0.0}}
WIDTH, HEADS = 48, 2


class Dense:
    """Huginn a position at a time, from a first state of zero. Loop d reads each position at min(d, its last loop)."""

    def __init__(self):
        self.weights = {
            name.removeprefix("transformer."): x for name, x in load_file(HUGINN / "model.safetensors").items()
        }
        self.cache = defaultdict(lambda: defaultdict(list))  # block, position -> (key, value) by loop

    def norm(self, x, name):
        return functional.rms_norm(x, (WIDTH,), self.weights[name + ".weight"], 1e-6)

    def block(self, x, name, position):
        weights, cache = self.weights, self.cache[name]
        q, k, v = (weights[name + ".attn.Wqkv.weight"] @ self.norm(x, name + ".norm_1")).view(3, HEADS, -1)
        turn = torch.view_as_complex(weights["freqs_cis"][0, position])
        q, k = (
            torch.view_as_real(torch.view_as_complex((part + bias[0]).view(HEADS, -1, 2)) * turn).flatten(1)
            for part, bias in zip((q, k), weights[name + ".attn.qk_bias"], strict=True)
        )
        cache[position].append(torch.stack([k, v]))
        keys, values = torch.stack([loops[: len(cache[position])][-1] for loops in cache.values()], 2)
        attended = functional.scaled_dot_product_attention(q[:, None], keys, values).flatten()
        x = self.norm(x + weights[name + ".attn.proj.weight"] @ attended, name + ".norm_2")
        gate, up = (weights[name + ".mlp.fc.weight"] @ self.norm(x, name + ".norm_3")).chunk(2)
        return self.norm(x + weights[name + ".mlp.proj.weight"] @ (functional.silu(gate) * up), name + ".norm_4")

    def stack(self, x, name, layers, position):
        for layer in range(layers):
            x = self.block(x, f"{name}.{layer}", position)
        return x

    def step(self, token, position, max_loops, threshold=0.0, delay=0, min_loops=1):
        injected = self.stack(self.weights["wte.weight"][token] * WIDTH**0.5, "prelude", 2, position)
        latent, last = torch.zeros(WIDTH), max_loops
        for loops in range(1, max_loops + 1):
            previous, latent = latent, self.weights["adapter.weight"] @ torch.cat([latent, injected])
            latent = self.stack(latent, "core_block", 4, position)
            if (latent - previous).norm() / latent.norm() < threshold:
                last = min(last, max(loops + delay, min_loops))
            if loops == last:
                break
        final = self.norm(self.stack(self.norm(latent, "ln_f"), "coda", 2, position), "ln_f")
        return (self.weights["wte.weight"] @ final).log_softmax(0), loops

    def greedy(self, prompt, params):
        max_loops, case = params.max_loops or 8, defaultdict(list)
        for position, token in enumerate(prompt):
            logprobs, loops = self.step(token, position, max_loops)
        for position in range(len(prompt), len(prompt) + params.max_tokens):
            for name, value in (("token_ids", int(logprobs.argmax())), ("logprobs", float(logprobs.max()))):
                case[name].append(value)
            case["exit_depths"].append(loops)
            rule = params.exit_threshold, params.exit_delay, params.min_loops
            logprobs, loops = self.step(case["token_ids"][-1], position, max_loops, *rule)
        return case


def greedy(**changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": 10, "ignore_eos": True} | changes)


@pytest.mark.parametrize("together", [False, True], ids=["alone", "one batch"])
def test_every_fixture_case(make_llm, device, together):
    llm, cases = make_llm(HUGINN, device, **STILL), expected("huginn-random")["cases"]
    prompts, params = prompts_and_params(cases)
    outputs = llm.generate(prompts, params) if together else [out for (out,) in map(llm.generate, prompts, params)]
    for output, case in zip(outputs, cases, strict=True):
        assert_matches(output, case)


@pytest.mark.parametrize("layout", ["alias", "copy"])
def test_early_exits_match_a_dense_oracle(make_llm, device, layout):
    prompts = [[5], [9, 8, 7, 6], [40, 41, 42], [100, 3]]
    params = [
        greedy(exit_threshold=0.85),
        greedy(exit_threshold=0.7, exit_delay=1),
        greedy(exit_threshold=0.6, min_loops=3, max_loops=5),
        greedy(exit_threshold=0.03, max_loops=16, max_tokens=5),  # deeper, this fixture amplifies rounding
    ]
    outputs = make_llm(HUGINN, device, kv_layout=layout, **STILL).generate(prompts, params)
    for output, prompt, own in zip(outputs, prompts, params, strict=True):
        assert_matches(output, Dense().greedy(prompt, own))
    assert len({depth for output in outputs for depth in output.outputs[0].exit_depths[1:]}) > 4


def test_up_to_64_loops_can_be_asked_for(make_llm, device, checkpoints):
    llm = make_llm(checkpoints("huginn"), device)
    whole, settled = llm.generate(
        ["hi"] * 2, [greedy(max_loops=64, exit_threshold=at, max_tokens=3) for at in (0, 1e-3)]
    )
    assert whole.outputs[0].exit_depths == [64] * 3
    assert 16 < max(settled.outputs[0].exit_depths[1:]) < 64
    assert settled.outputs[0].token_logprobs == pytest.approx(whole.outputs[0].token_logprobs, abs=0.02)
    with pytest.raises(InvalidRequestError, match=r"max_loops \(65\).*64"):
        llm.generate("hi", greedy(max_loops=65))


def test_a_position_holds_one_record_per_loop_and_one_for_prelude_and_coda(make_llm, device):
    engine = make_llm(HUGINN, device, async_scheduling=False, speculate=False).engine
    engine.add_request("a", [5, 6], greedy(exit_trace=[8, 1, 8, 3], max_tokens=5))
    held = []
    while engine.has_unfinished_requests():
        if any(not output.finished for output in engine.step()):
            held.append(engine.stats().records_total - engine.stats().records_free)
    assert held == [18, 20, 29, 33]
    assert engine.stats().decode_ticks == 1 + 8 + 3 + 8  # the prelude takes none
    assert engine.stats().rows_per_depth == (6, 5, 5, 4, 4, 4, 4, 4) + (0,) * 56


def test_rows_wait_for_each_other_so_that_most_ticks_run_no_coda(make_llm, device):
    engine = make_llm(HUGINN, device, async_scheduling=False, speculate=False).engine
    dice = torch.Generator().manual_seed(0)
    for index in range(24):
        trace = torch.randint(4, 25, (8,), generator=dice).tolist()
        engine.add_request(str(index), [index], greedy(max_loops=24, max_tokens=8, exit_trace=trace))
    coda_rows = []
    while engine.has_unfinished_requests():
        engine.step()
        coda_rows.append(int(engine.worker.runner.state.stage_counts.computed))
    assert sum(coda_rows) == 24 * 8
    assert sum(map(bool, coda_rows)) < len(coda_rows) / 4


def test_the_first_state_follows_the_engines_seed_and_prefix_hits_stay_valid(make_llm, device):
    prompt, params = list(range(10, 30)), greedy(max_loops=2)
    llm = make_llm(HUGINN, device)
    (cold,), (warm,) = llm.generate([prompt], params), llm.generate([prompt], params)
    assert warm.num_cached_tokens == 19
    assert_same(warm, cold, device)
    for options in ({"seed": 1}, STILL):
        (other,) = make_llm(HUGINN, device, **options).generate([prompt], params)
        assert other.outputs[0].token_logprobs != pytest.approx(cold.outputs[0].token_logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "spread"), [({}, 0.4**0.5), ({"init_values": {"std": 0.01, "embed_scale": 2}, "init_scale": 3}, 0.06)]
)
def test_the_first_state_is_a_normal_cut_at_three_deviations(make_llm, device, overrides, spread):
    engine = make_llm(HUGINN, device, async_scheduling=False, max_num_batched_tokens=250, hf_overrides=overrides).engine
    engine.add_request("a", [5] * 250, greedy())
    engine.step()
    state = engine.worker.runner.state
    noise = state.hidden[state.rows.hidden_row[:250], :WIDTH] / spread
    assert 2.9 < noise.abs().max() <= 3.001
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 0.9866), abs=0.02)
    assert abs(float((noise[1:] * noise[:-1]).mean())) < 0.03
    finish(engine)


def test_chat_calls_the_assistant_huginn_and_stops_at_its_own_tokens(make_llm, tmp_path):
    folder = write_family("huginn", tmp_path, vocab_size=65536)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    llm = make_llm(folder, max_num_batched_tokens=32)
    messages = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    for token in (65504, 65505, 65508):
        (output,) = llm.chat(messages, SamplingParams(logit_bias={token: 100}))
        assert output.prompt == "user:x;Huginn:x;user:x;"
        assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([token], "stop")


def test_a_request_that_exactly_fills_the_budget_runs(make_llm):
    record_bytes = make_llm(HUGINN).engine.info.record_bytes
    llm = make_llm(HUGINN, "simulated", kv_cache_memory_bytes=20 * 9 * record_bytes)
    (output,) = llm.generate([[5] * 11], greedy(max_tokens=10))
    assert (llm.engine.max_model_len, len(output.outputs[0].token_ids), llm.engine.stats().preemptions) == (21, 10, 0)
