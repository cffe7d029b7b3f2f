"""Per-loop outputs and every exit rule, against the makers' values and against dense forward passes."""

import json
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from loopserve import SamplingParams
from tests.checkpoints import OURO_RANDOM, expected
from tests.models import test_huginn

PROMPT = [5, 60, 7, 41, 9, 23]


class DenseDecoder:
    """Ouro or Nanbeige, a position at a time. Loop d reads each position at min(d, its last loop)."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {
            name.removeprefix("model."): x.float() for name, x in load_file(folder / "model.safetensors").items()
        }
        self.cache = defaultdict(lambda: defaultdict(list))

    def norm(self, x, name):
        weight = self.weights.get(name + ".weight")
        return x if weight is None else functional.rms_norm(x, x.shape, weight, self.config.get("rms_norm_eps", 1e-6))

    def layer(self, x, prefix, position):
        def linear(name, x):
            return self.weights[f"{prefix}{name}_proj.weight"] @ x

        size, cache, normed = self.config["head_dim"], self.cache[prefix], self.norm(x, prefix + "input_layernorm")
        q, k, v = (linear(f"self_attn.{name}", normed).view(-1, size) for name in "qkv")
        turn = torch.exp(1j * position * self.config.get("rope_theta", 1e4) ** (-torch.arange(0, size, 2) / size))
        q, k = (torch.view_as_real(torch.complex(*part.chunk(2, 1)) * turn).flatten(1) for part in (q, k))
        cache[position].append(torch.stack([k, v]))
        keys, values = torch.stack([loops[: len(cache[position])][-1] for loops in cache.values()], 2)
        attended = functional.scaled_dot_product_attention(q[:, None], keys, values, enable_gqa=True).flatten()
        x = x + self.norm(linear("self_attn.o", attended), prefix + "input_layernorm_2")
        normed = self.norm(x, prefix + "post_attention_layernorm")
        inner = functional.silu(linear("mlp.gate", normed)) * linear("mlp.up", normed)
        return x + self.norm(linear("mlp.down", inner), prefix + "post_attention_layernorm_2")

    def loops(self, token, position):
        """Yields the state before and after each loop, the log-probabilities and the gate's logit."""
        state, weights = self.weights["embed_tokens.weight"][token], self.weights
        while True:
            previous = state
            for layer in range(self.config["num_hidden_layers"]):
                state = self.layer(state, f"layers.{layer}.", position)
            state, gate = self.norm(state, "norm"), torch.zeros(())
            if "early_exit_gate.bias" in weights:
                gate = (weights["early_exit_gate.weight"] @ state + weights["early_exit_gate.bias"])[0]
            yield previous, state, (weights["lm_head.weight"] @ state).log_softmax(0), gate


class DenseHuginn(test_huginn.Dense):
    def loops(self, token, position):
        injected = self.stack(self.weights["wte.weight"][token] * test_huginn.WIDTH**0.5, "prelude", 2, position)
        state = torch.zeros(test_huginn.WIDTH)
        while True:
            previous = state
            state = self.stack(self.weights["adapter.weight"] @ torch.cat([state, injected]), "core_block", 4, position)
            for layer in range(2):  # only a position's last coda stays
                self.cache[f"coda.{layer}"].pop(position, None)
            final = self.norm(self.stack(self.norm(state, "ln_f"), "coda", 2, position), "ln_f")
            yield previous, state, (self.weights["wte.weight"] @ final).log_softmax(0), torch.zeros(())


def dense_position(dense, token, position, rule, threshold, max_loops):
    """The signal, the state and the log-probabilities after each loop until the rule lets it leave."""
    found, survival = [], 1.0
    for previous, state, logprobs, gate in dense.loops(token, position):
        survival *= 1 - gate.sigmoid()
        signal = {
            "gate": 1 - survival,
            "state_change": (state - previous).norm() / state.norm(),
            "entropy": -(logprobs.exp() * logprobs).sum(),
            "confidence": logprobs.max().exp(),
            "kl": (found[-1][2].exp() * (found[-1][2] - logprobs)).sum() if found else None,
        }[rule]
        found.append((None if signal is None else float(signal), state, logprobs))
        is_compared = threshold is not None and signal is not None
        if len(found) == max_loops or (is_compared and (signal >= threshold) == (rule in ("gate", "confidence"))):
            return found


def assert_entry(output, token, signal, state, logprobs):
    assert output.exit_signal == pytest.approx(signal, abs=1e-3)
    torch.testing.assert_close(output.hidden_state, state, atol=1e-3, rtol=0)
    assert list(output.logprobs) == list(dict.fromkeys([token, *logprobs.topk(3).indices.tolist()]))
    for listed, entry in output.logprobs.items():
        assert entry.logprob == pytest.approx(float(logprobs[listed]), abs=1e-3)
        assert entry.rank == 1 + (logprobs > logprobs[listed]).sum()


@pytest.mark.parametrize("family", ["ouro", "nanbeige", "huginn"])
def test_each_rule_matches_a_dense_pass_with_more_loops_than_trained(make_llm, device, family, model):
    folder = {"ouro": OURO_RANDOM, "huginn": test_huginn.HUGINN}.get(family, model)
    loops = 10 if family == "huginn" else 5
    llm = make_llm(folder, device, loop_limit=loops, **(test_huginn.STILL if family == "huginn" else {}))
    rules = llm.engine.info.exit_rules
    assert rules == ("gate", "state_change", "entropy", "confidence", "kl")[family != "ouro" :]
    plain = {"max_tokens": 7, "max_loops": loops, "ignore_eos": True, "seed": 2}
    asking = plain | {"loop_logprobs": 3, "loop_hidden_states": True}

    thresholds = []
    off = [SamplingParams(exit_rule=rule, exit_threshold=1 if rule == "gate" else None, **asking) for rule in rules]
    for output in llm.generate([PROMPT] * len(rules), off):
        assert output.outputs[0].exit_depths == [loops] * 7
        signals = sorted(each.exit_signal for own in output.outputs[0].loop_outputs for each in own[1:-1])
        thresholds.append(sum(signals[len(signals) // 2 :][:2]) / 2)
    pairs = list(zip(rules, thresholds, strict=True))
    params = [SamplingParams(exit_rule=rule, exit_threshold=at, **own) for own in (asking, plain) for rule, at in pairs]
    samples = [output.outputs[0] for output in llm.generate([PROMPT] * len(params), params)]

    for (rule, threshold), sample, unasked in zip(pairs, samples, samples[len(rules) :], strict=False):
        assert (unasked.token_ids, unasked.exit_depths) == (sample.token_ids, sample.exit_depths)
        assert unasked.token_logprobs == pytest.approx(sample.token_logprobs, rel=0, abs=1e-4 * (device != "cuda"))
        assert unasked.loop_outputs is None and min(sample.exit_depths) < loops
        dense = DenseHuginn() if family == "huginn" else DenseDecoder(folder)
        wanted = [
            dense_position(dense, token, position, rule, threshold if position >= len(PROMPT) else None, loops)
            for position, token in enumerate(PROMPT + sample.token_ids[:-1])
        ][len(PROMPT) - 1 :]
        assert sample.exit_depths == list(map(len, wanted)) == list(map(len, sample.loop_outputs))
        for token, outputs, entries in zip(sample.token_ids, sample.loop_outputs, wanted, strict=True):
            for output, entry in zip(outputs, entries, strict=True):
                assert_entry(output, token, *entry)


def test_logits_and_gates_are_the_makers(make_llm, device):
    wanted, llm = expected("ouro-random")["per_loop"], make_llm(OURO_RANDOM, device)
    first, *rest = wanted["prompt_token_ids"]
    params = SamplingParams(exit_threshold=1, loop_logprobs=20)
    sample = llm.score([first], [*rest, 77], params)[0].outputs[0]
    left = 1 - (1 - torch.tensor(wanted["gate_logits"]).sigmoid()).cumprod(0).T
    found = torch.tensor([[each.exit_signal for each in loops] for loops in sample.loop_outputs])
    torch.testing.assert_close(found, left, atol=1e-3, rtol=0)
    for output, logits in zip(sample.loop_outputs[-1], torch.tensor(wanted["last_position_logits"]), strict=True):
        tokens = [77, *logits.topk(20).indices.tolist()]
        assert {token: each.logprob for token, each in output.logprobs.items()} == pytest.approx(
            dict(zip(tokens, logits.log_softmax(0)[tokens].tolist(), strict=True)), abs=1e-3
        )
