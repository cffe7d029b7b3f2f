"""`TrainableModel` against the engine, and its gradients against plain autograd."""

import copy
import gc
import random
import weakref

import pytest
import torch
from safetensors.torch import load_file

from loopserve import CheckpointError, ConfigError, InvalidRequestError, SamplingParams
from loopserve.training import TrainableModel, kernels
from loopserve.training import model as model_module
from tests.checkpoints import OURO_RANDOM
from tests.doubles import SimulatedGpu
from tests.families import CONFIGS, FAMILIES, write_family
from tests.ops import twins
from tests.training.plain_ouro import TrainableOuro
from tests.training.rollouts import RAGGED, TINY, assert_scores, columns

TRAINABLE = [family for family in FAMILIES if family not in ("granite", "hrm_text", "inkling")]
LOOPS = {"ouro": 4, "huginn": 4, "nanbeige": 2, "dory": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def roll_out(llm, family, lengths=(9, 1, 30), tokens=12):
    """Two samples for each prompt, at mixed depths. Returns them with their temperatures and the engine's numbers."""
    rng, loops = random.Random(0), LOOPS.get(family, 1)
    prompts = [[rng.randrange(100) for _ in range(length)] for length in lengths]
    settings = [
        SamplingParams(
            n=2,
            seed=index,
            ignore_eos=True,
            temperature=(0.7, 1.0, 1.5)[index % 3],
            max_tokens=tokens - index,
            max_loops=(most := max(1, loops - index % 2)),
            exit_trace=[most] + [rng.randint(1, most) for _ in range(tokens)],
        )
        for index in range(len(prompts))
    ]
    *rollouts, wanted = columns(llm.generate(prompts, settings))
    return rollouts, [each.temperature for each in settings for _ in range(2)], wanted


def assert_equal(scores, wanted):
    assert [row[mask].tolist() for row, mask in zip(scores.logprobs, scores.mask, strict=True)] == wanted


def assert_as_the_engine(scores, wanted):
    """Only a GPU is batch-invariant."""
    (assert_equal if scores.logprobs.is_cuda else assert_scores)(scores, wanted)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_gradients(found, wanted, tolerance):
    assert found.keys() == wanted.keys()
    scale = max(each.norm() for each in wanted.values())
    errors = {name: float((found[name] - each).norm() / (each.norm() + 1e-4 * scale)) for name, each in wanted.items()}
    assert max(errors.values()) < tolerance, max(errors, key=errors.get)


def mixed(tensor):
    return (tensor * torch.linspace(-1, 2, tensor.numel(), device=tensor.device).cos().view_as(tensor)).sum()


@pytest.mark.parametrize("family", TRAINABLE)
def test_log_probabilities_are_the_engines(make_llm, device, family, model):
    """On a GPU: float32 master weights under a bfloat16 engine, with rows in several ticks and several parts."""
    options = {"dtype": "auto", "logprobs_mode": "processed", "seed": 3, "enforce_eager": True, "max_num_seqs": 4}
    llm = make_llm(model, device, **options)
    trained = TrainableModel.from_pretrained(model, device=device, seed=3)
    with torch.no_grad():
        for weight in trained.parameters():
            weight.mul_(1 + 0.01 * torch.randn_like(weight))
    llm.engine.update_weights(trained.named_parameters())
    long = device == "cuda" and family != "ouro"
    rollouts, temperatures, wanted = roll_out(llm, family, *([(9, 1, 530, 700, 250, 600), 40] if long else ()))
    assert_as_the_engine(trained(*rollouts, temperatures), wanted)
    with torch.no_grad():
        assert_as_the_engine(trained(*(each[3:5] for each in rollouts), temperatures[3:5]), wanted[3:5])
        next(weight for name, weight in trained.named_parameters() if "mlp" in name).mul_(1.5)
        changed = trained(*rollouts, temperatures)
    assert (changed.logprobs[0, 0] - wanted[0][0]).abs() > 0


@pytest.mark.parametrize("family", ["ouro", "huginn"])
def test_a_whole_episode_has_the_engines_log_probabilities(make_llm, device, family, model):
    """The last turn carries on from a cut, without given tokens before it."""
    options = {"dtype": "auto", "logprobs_mode": "processed", "seed": 3, "enforce_eager": True, "max_num_seqs": 4}
    llm, prompt, wanted = make_llm(model, device, **options), [49, 43, 50], []
    for turn, reply in enumerate(([45, 51, 61], [], [])):
        params = SamplingParams(temperature=0.8, seed=turn, ignore_eos=True, max_tokens=4, exit_trace=[4, 1, 3, 2])
        (output,) = llm.generate(prompt, params)
        prompt, wanted = output.continuation(reply), wanted + output.outputs[0].token_logprobs
    logprobs, mask = TrainableModel.from_pretrained(model, device=device, seed=3)([prompt], temperature=0.8)
    assert mask.tolist() == [[True] * 4 + [False] * 3 + [True] * 8]
    assert logprobs[mask].tolist() == pytest.approx(wanted, abs=0 if device == "cuda" else 1e-3, rel=0)


@pytest.mark.parametrize("family", ["ouro", "nanbeige"])
def test_more_loops_than_trained(make_llm, family, model):
    params = SamplingParams(seed=0, ignore_eos=True, max_tokens=3, max_loops=6, exit_trace=[6, 5, 1])
    *rollouts, wanted = columns(make_llm(model, loop_limit=6).generate([[49, 43, 50]], params))
    assert_scores(TrainableModel.from_pretrained(model, loop_limit=6)(*rollouts), wanted)


def test_lora_is_merged_as_the_engine_merges_it(make_llm, device):
    peft = pytest.importorskip("peft")
    options = {"dtype": "auto", "logprobs_mode": "processed", "seed": 3, "enforce_eager": True, "max_num_seqs": 4}
    llm, config = make_llm("demo", device, **options), peft.LoraConfig(target_modules="all-linear")
    trained = peft.get_peft_model(TrainableModel.from_pretrained("demo", device=device), config)
    with torch.no_grad():
        for weight in trained.parameters():
            weight.add_(0.02 * torch.randn_like(weight) * weight.requires_grad)
    llm.engine.update_weights(trained)
    rollouts, temperatures, wanted = roll_out(llm, "ouro", (9, 4), tokens=5)
    scores = trained(*rollouts, temperatures)
    assert_as_the_engine(scores, wanted)
    assert {name.split(".")[-3] for name in gradients(trained, scores.logprobs.sum())} == {"lora_A", "lora_B"}


def test_a_saved_adapter_names_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    with pytest.raises(AttributeError, match="leave task_type out"):
        peft.get_peft_model(TrainableModel(TINY), peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    config = peft.LoraConfig(target_modules="all-linear", exclude_modules=["lm_head"], init_lora_weights=False)
    trained = peft.get_peft_model(TrainableModel.from_pretrained("demo"), config)
    trained.save_pretrained(tmp_path)
    assert not any("lm_head" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    torch.testing.assert_close(TrainableModel.from_pretrained(tmp_path)(*RAGGED), trained(*RAGGED))


@pytest.mark.gpu
def test_raw_log_probabilities_are_those_at_temperature_one(make_llm):
    rollouts, _, wanted = roll_out(make_llm(OURO_RANDOM, "cuda", dtype="auto", enforce_eager=True), "ouro")
    assert_equal(TrainableModel.from_pretrained(OURO_RANDOM, device="cuda")(*rollouts), wanted)


@pytest.mark.skipif(twins.ON_GPU, reason="the GPU's tests run the kernels for real")
@pytest.mark.parametrize("family", ["huginn", "qwen3"])
def test_the_gpus_kernels_run_in_the_interpreter(monkeypatch, family, model):
    trained, rollouts = TrainableModel.from_pretrained(model), [[[5, 6], [5, 6]], [[7, 8], [9]], [[2, 1], [2]]]
    rollouts[2] = rollouts[2] if family == "huginn" else [[1, 1], [1]]
    wanted, card = trained(*rollouts, 0.8), SimulatedGpu()
    card.ops = twins.kernels
    monkeypatch.setattr(model_module, "choose_platform", lambda _: card)
    found = trained(*rollouts, 0.8)
    torch.testing.assert_close(found.logprobs, wanted.logprobs, atol=1e-4, rtol=0)
    assert_gradients(gradients(trained, mixed(found.logprobs)), gradients(trained, mixed(wanted.logprobs)), 1e-3)


def test_scaled_rope_and_biases(make_llm, tmp_path):
    changes = {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "rope_scaling": YARN}
    folder = write_family("qwen2", tmp_path, **changes)
    rollouts, _, wanted = roll_out(make_llm(folder), "llama")
    for dtype in (torch.float32, torch.float64):
        scores = TrainableModel.from_pretrained(folder, dtype=dtype)(*rollouts)
        assert_scores(scores._replace(logprobs=scores.logprobs.float()), wanted)


@pytest.mark.parametrize("engine_dtype", [torch.float32, torch.bfloat16])
def test_gradients_through_aliased_kv_are_plain_autograds(monkeypatch, make_llm, device, engine_dtype):
    monkeypatch.setattr(kernels, "TICK_ROWS", (16,) if device == "cpu" else (256,))
    rollouts, temperatures, _ = roll_out(make_llm(OURO_RANDOM), "ouro", (9, 1, 30, 70))
    plain = TrainableOuro.from_pretrained(OURO_RANDOM, device=device)
    exact = TrainableModel.from_pretrained(OURO_RANDOM, device=device, engine_dtype=engine_dtype)
    found, wanted = (gradients(each, mixed(each(*rollouts, temperatures).logprobs)) for each in (exact, plain))
    assert_gradients(found, wanted, 1e-3 if engine_dtype == torch.float32 else 0.15)


@pytest.mark.parametrize("family", TRAINABLE)
def test_every_output_has_the_gradient_of_a_finite_difference(make_llm, family, model):
    rollouts, temperatures, wanted = roll_out(make_llm(model, logprobs_mode="processed"), family, (5, 20), tokens=6)
    exact = TrainableModel.from_pretrained(model)
    plain = copy.deepcopy(exact).double()

    def loss(model):
        scores = model(*rollouts, temperatures, per_loop=True)
        outputs = scores.logprobs, scores.loop_logprobs, scores.gate_logits
        return sum(mixed(each) for each in outputs if each is not None)

    scores = plain(*rollouts, temperatures)
    assert_scores(scores._replace(logprobs=scores.logprobs.float()), wanted)
    slopes = gradients(plain, loss(plain))
    assert slopes.keys() == dict(plain.named_parameters()).keys()
    assert_gradients(gradients(exact, loss(exact)), slopes, 2e-3)
    torch.manual_seed(0)
    direction, ends = {name: torch.randn_like(each) for name, each in slopes.items()}, []
    with torch.no_grad():
        for step in (1e-7, -2e-7):
            for name, weight in plain.named_parameters():
                weight += step * direction[name]
            ends.append(float(loss(plain)))
    slope = sum(float((slopes[name] * each).sum()) for name, each in direction.items())
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-7, rel=1e-4)


@pytest.mark.parametrize("family", LOOPS)
def test_per_loop_outputs_are_the_engines(make_llm, family, model):
    trace = [LOOPS[family], 1, 2, LOOPS[family], 1]
    params = SamplingParams(seed=0, max_tokens=5, ignore_eos=True, exit_trace=trace, loop_logprobs=0, logprobs=20)
    (output,) = make_llm(model).generate([[49, 43, 50]], params)
    (sample,) = output.outputs
    scores = TrainableModel.from_pretrained(model)(*columns([output])[:3], per_loop=True, entropy=True)
    assert scores.loop_mask[0].sum(1).tolist() == sample.exit_depths == trace
    loops = [
        (token, loop) for token, outputs in zip(sample.token_ids, sample.loop_outputs, strict=True) for loop in outputs
    ]
    wanted = [loop.logprobs[token].logprob for token, loop in loops]
    assert scores.loop_logprobs[scores.loop_mask].tolist() == pytest.approx(wanted, abs=1e-3)
    assert not scores.loop_logprobs[~scores.loop_mask].any()
    if family == "ouro":
        left = 1 - (1 - scores.gate_logits.sigmoid()).cumprod(2)
        assert left[scores.loop_mask].tolist() == pytest.approx([loop.exit_signal for _, loop in loops], abs=1e-4)
    else:
        assert scores.gate_logits is None


def test_entropy_is_that_of_the_tempered_distribution():
    trained = TrainableModel.from_pretrained(OURO_RANDOM)
    logits = trained.unroll(torch.tensor([[1, 2, 3]])).logits[0, 1:, -1]
    for each in (trained, copy.deepcopy(trained).double()):
        entropy = each([[1, 2]], [[3, 4]], [[4, 4]], 0.5, entropy=True).entropy
        assert not entropy.requires_grad
        wanted = torch.distributions.Categorical(logits=logits / 0.5).entropy()
        torch.testing.assert_close(entropy[0].float(), wanted, atol=1e-3, rtol=0)


def test_unroll_equals_the_plain_ouros():
    tokens = torch.randint(100, (2, 9), generator=torch.Generator().manual_seed(0))
    found, plain = (kind.from_pretrained(OURO_RANDOM).unroll(tokens, 0.5) for kind in (TrainableModel, TrainableOuro))
    assert len(plain.depths.unique()) > 1
    torch.testing.assert_close(found, plain, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["huginn", "nanbeige", "dory"])
def test_unroll_without_a_gate_runs_every_loop(family, model):
    trained, loops = TrainableModel.from_pretrained(model), LOOPS[family]
    logits, gate_logits, depths = trained.unroll(torch.tensor([[1, 2, 3]]))
    assert (gate_logits.shape, depths.tolist()) == ((1, 3, 0), [[loops] * 3])
    wanted = trained([[1, 2, 3]], [[4]], [[loops]], per_loop=True).loop_logprobs[0, 0]
    torch.testing.assert_close(logits[0, -1].log_softmax(1)[:, 4], wanted, atol=1e-3, rtol=0)
    with pytest.raises(InvalidRequestError, match="has no gate"):
        trained.unroll(torch.tensor([[1, 2, 3]]), 0.5)


def test_a_groups_prompt_runs_once_and_only_rows_in_the_loop_run(monkeypatch):
    rows, run = [], kernels.KernelRunner.run
    monkeypatch.setattr(
        kernels.KernelRunner, "run", lambda *arguments: rows.append(len(arguments[2])) or run(*arguments)
    )
    TrainableModel(TINY)([[1, 2, 3, 4, 5]] * 2, [[1, 2, 3], [4, 5]], [[3, 1, 2], [3, 1]])
    assert rows == [4 + 2 + 3, 4 + 2 + 1, 4 + 2]


def test_the_backward_pass_frees_the_kv_and_the_copied_weights(monkeypatch):
    storages, start = [], kernels.KernelRunner.__init__

    def watch(runner, ops, spec, *others):
        start(runner, ops, spec, *others)
        storages.extend(
            weakref.ref(each.untyped_storage()) for each in (runner._state.pool, spec.loop_linears[0].weight)
        )

    monkeypatch.setattr(kernels.KernelRunner, "__init__", watch)
    gc.disable()
    try:
        scores = TrainableModel(TINY)(*RAGGED)
        assert None not in [storage() for storage in storages]
        scores.logprobs.sum().backward()
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


def test_given_tokens_run_as_a_prompt_and_are_not_scored():
    trained = TrainableModel.from_pretrained(OURO_RANDOM)
    tokens, depths = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10], [0, 0, 4, 1, 2, 0, 0, 4, 1, 0]
    episode = {"prompt_token_ids": tokens, "prompt_exit_depths": depths}
    whole = trained([episode])
    assert whole.mask.tolist() == [[depth > 0 for depth in depths[2:]]]
    assert torch.equal(whole.logprobs, trained([tokens[:2]], [tokens[2:]], [depths[2:]]).logprobs)
    plain = TrainableOuro.from_pretrained(OURO_RANDOM)(
        [tokens[:2]], [tokens[2:]], [[depth or 4 for depth in depths[2:]]]
    )
    torch.testing.assert_close(whole.logprobs, plain.logprobs * whole.mask, atol=1e-3, rtol=0)
    last_turn = trained([{name: values[:7] for name, values in episode.items()}], [[8, 9]], [[4, 1]])
    torch.testing.assert_close(last_turn.logprobs, whole.logprobs[:, 5:7], atol=1e-4, rtol=0)


def test_samples_without_tokens_are_masked_out():
    trained = TrainableModel(TINY)
    alone = trained([[4]], [[3, 1]], [[2, 1]]).logprobs[0].tolist()
    assert_scores(trained([[1, 2, 3], [4]], [[], [3, 1]], [[], [2, 1]]), [[], alone])
    empty = trained([[1, 2]], [[]], [[]], per_loop=True, entropy=True)
    assert empty.logprobs.shape == empty.entropy.shape == empty.gate_logits.shape[:2] == (1, 0)
    empty.logprobs.sum().backward()


@pytest.mark.parametrize("family", TRAINABLE)
def test_parameters_are_the_checkpoints_tensors_and_are_saved_so(tmp_path, model):
    trained, stored = TrainableModel.from_pretrained(model), load_file(model / "model.safetensors")
    trained.save_pretrained(tmp_path)
    for found in (dict(trained.state_dict()), load_file(tmp_path / "model.safetensors")):
        torch.testing.assert_close(found, stored, atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2]],), "episode 0 must be a result of output.continuation"),
        (([{"prompt_token_ids": [1, 2]}],), "episode 0 must be a result of output.continuation"),
        (([{"prompt": "1+2=", "prompt_exit_depths": [0]}],), "prompt_token_ids of episode 0 must be a list"),
        (([{"prompt_token_ids": [1, 2], "exit_depths": [0, 3]}], [[2]], [[3]]), "has the key 'exit_depths'"),
        (([[1, 2]], [[2, 2]], [[2, 3]]), "If its prompt was a continuation, pass that in prompt_ids"),
        (([{"prompt_token_ids": [1, 2], "prompt_exit_depths": [0]}],), "one entry for each"),
        (([{"prompt_token_ids": [1, 2], "prompt_exit_depths": [3, 3]}],), "0 for the first"),
        (([[1]], [[2, 2, 2]], [[3, 0, 2]]), "an episode keeps one max_loops"),
        (([[1]], [[2, 2]], [[3, -1]]), "from 0 to 3, got -1"),
        (([[1]], [[2]], None), "exit_depths must be a list"),
    ],
)
def test_bad_rollouts_are_refused(arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        TrainableModel(TINY)(*arguments)


def test_bad_models_are_refused():
    with pytest.raises(CheckpointError, match="GraniteHybrid models cannot be trained: their Mamba layers"):
        TrainableModel(CONFIGS["granite"])
    with pytest.raises(ConfigError, match="engine_dtype must be one of"):
        TrainableModel(TINY, engine_dtype="int8")
    with pytest.raises(ConfigError, match="device must be"):
        TrainableModel.from_pretrained("demo", device="gpu")
    for config in (TINY, TINY | {"model_type": "llama"}):
        with pytest.raises(ConfigError, match="loop_limit must be"):
            TrainableModel(config, loop_limit=2)
    resized = TrainableModel(TINY)
    resized.lm_head = torch.nn.Linear(4, 9, bias=False)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight has shape \[9, 4\]"):
        resized(*RAGGED)
