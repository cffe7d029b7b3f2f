"""`TrainableModel`: any trainable family, with the engine's log-probabilities and PyTorch's gradients."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from loopserve.checkpoint import base_folder, locate, read_config
from loopserve.checkpoint.config import MAX_LOOPS
from loopserve.checkpoint.layout import ADD_GATE, MERGED_MARK
from loopserve.checkpoint.location import has_adapter
from loopserve.checkpoint.saved_defaults import SavedDefaults, read_defaults
from loopserve.config import EngineConfig
from loopserve.errors import CheckpointError, ConfigError, InvalidRequestError
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config
from loopserve.models.base import Model
from loopserve.models.defaults import checked_defaults, fit_defaults
from loopserve.models.gate import GATE_MODULE, GATE_WEIGHTS
from loopserve.models.loading import open_checkpoint, warn_of_unused, weight_targets
from loopserve.models.loop_spec import LoopSpec
from loopserve.ops import reference
from loopserve.ops.reference.exits import gate_survival, rule_holds
from loopserve.ops.state import Phase
from loopserve.outputs import RequestOutput
from loopserve.planning.plan import ExitRule
from loopserve.sampling_params import SamplingParams
from loopserve.settings.checks import Checker
from loopserve.training import adapters, files, inputs, settings
from loopserve.training.base_weights import BaseChanges, unfreeze, weights_digest
from loopserve.training.blocks import BRANCHES
from loopserve.training.packing import Packing, pack, pack_matrix
from loopserve.training.parameters import add_parameters, build_spec, refuse_skipped_work
from loopserve.training.passes import ExactPass, Pass
from loopserve.training.results import DetailedScores, Scores, Unrolled
from loopserve.training.sampler import Sampler
from loopserve.worker.platform import auto_dtype, choose_device, choose_platform

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

Prompts: TypeAlias = Sequence[RequestOutput | Sequence[RequestOutput] | Sequence[int] | Mapping[str, Any]]
Rows: TypeAlias = Sequence[Sequence[int]] | None
Temperatures: TypeAlias = float | Sequence[float]


class TrainableModel(nn.Module):
    """Parameters have the checkpoint's names, so `engine.update_weights` takes them."""

    _is_loading = False
    """Whether the checkpoint's weights will be read, so that they need no random values."""

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        engine_dtype: torch.dtype | str | None = None,
        seed: int | None = 0,
        loop_limit: int | None = None,
    ) -> None:
        """Random weights, from torch's global generator, for the contents of a config.json.

        `engine_dtype`, `seed` and `loop_limit` are the engine's `dtype`, `seed` and `loop_limit`, with its defaults.
        """
        super().__init__()
        self._family = _checked_family(config)
        self._shape, self._targets = self._family.shape, weight_targets(self._family)
        self.checkpoint_config = copy.deepcopy(dict(config))
        """What a save writes as config.json. `update_weights` checks it against the engine's."""
        self._source: adapters.Source | None = None
        self._tokenizer_files: dict[str, bytes] = {}
        self._code_files: dict[str, bytes] = {}
        self._saved_defaults = SavedDefaults()
        self.name_or_path = ""
        """The checkpoint that was loaded. PEFT writes it into a saved adapter, as its base."""
        self.engine_dtype = None if engine_dtype in (None, "auto") else _read_dtype("engine_dtype", engine_dtype)
        self.seed = 0 if seed is None else Checker(ConfigError).integer("seed", seed, 0, 2**31 - 1)
        if loop_limit is not None:
            loops, most = self._shape.num_loops, MAX_LOOPS if self._shape.loop_limit > 1 else 1
            extra = Checker(ConfigError).integer("this model's loop_limit", loop_limit, loops, most) - loops
            self._shape = replace(self._shape, extra_loops=extra)
        with torch.device("meta") if self._is_loading else nullcontext():
            self._embedding, self._head = add_parameters(self, self._family)
        self.register_state_dict_pre_hook(TrainableModel.prepare_adapters_for_saving)  # type: ignore[no-untyped-call]

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] = "demo",
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype | str = torch.float32,
        revision: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        engine_dtype: torch.dtype | str | None = None,
        seed: int | None = 0,
        loop_limit: int | None = None,
        loop_layers: Sequence[int] | None = None,
        num_loops: int | None = None,
        loop_step: float | None = None,
        add_gate: bool = False,
    ) -> Self:
        """Load "demo", a folder or a Hub id. `dtype` is that of the parameters, and the rest are as in `LLM`.

        `add_gate` gives an untrained exit gate to a looped model that has none.
        """
        overrides = EngineConfig(
            hf_overrides=hf_overrides, loop_layers=loop_layers, num_loops=num_loops, loop_step=loop_step
        ).overrides
        if Checker(ConfigError).flag(ADD_GATE, add_gate):
            overrides[ADD_GATE] = True
        device, wanted = choose_device(device), None if dtype == "auto" else _read_dtype("dtype", dtype)
        folder = locate(
            model,
            revision=revision,
            accept=lambda folder, base: _checked_family(read_config(folder, overrides, base)),
        )
        unused: set[str] = set()
        config, tensors = open_checkpoint(folder, stated := read_config(folder, overrides), on_unused=unused.update)
        loaded: Self = cls.__new__(cls)
        loaded._is_loading = True  # a subclass's own tensors still get the values that its __init__ gives them
        cls.__init__(loaded, config, engine_dtype=engine_dtype, seed=seed, loop_limit=loop_limit)
        loaded.checkpoint_config["model_type"] = stated["model_type"]  # only loopserve knows a variant's name
        loaded.to(wanted or _read_dtype("dtype", stated.get("dtype") or stated.get("torch_dtype") or "float32"))
        if loaded._family.has_added_gate and loaded._weight.element_size() < 4:  # small steps would be rounded away
            loaded.get_submodule(GATE_MODULE).float()
        empty = files.allocate(loaded, device) - loaded._targets.keys()
        files.read_weights(tensors, loaded, loaded._family.aliases)
        unused.difference_update(loaded._targets)  # another family may have been tried first
        warn_of_unused(unused - files.read_own_weights(folder, loaded, unused, empty))
        loaded._note_source(folder)
        loaded._follow_defaults(read_defaults(folder, base_folder(folder), overrides), loop_limit)
        # A Hub id alone would name another revision's weights, and PEFT would look for "demo" on the Hub.
        is_hub_id = model != "demo" and isinstance(model, str) and not os.path.lexists(os.path.expanduser(model))
        loaded.name_or_path = os.fspath(model if is_hub_id and revision is None else folder)
        return loaded

    def _note_source(self, folder: Path) -> None:
        base, digest = base_folder(folder), self.weights_digest()
        self._source = adapters.Source(folder, has_adapter(folder), dict(read_config(base)), digest)
        self._tokenizer_files = files.read_tokenizer_files(folder, base)
        self._code_files = files.read_code_files(base, self.checkpoint_config)

    def _follow_defaults(self, saved: SavedDefaults, loop_limit: int | None) -> None:
        """Takes the default depth and the loop limit that an engine has for the same checkpoint."""
        defaults, shape = fit_defaults(self._family, saved, EngineConfig(loop_limit=loop_limit))
        self._shape = replace(shape, num_loops=defaults.max_loops, extra_loops=shape.loop_limit - defaults.max_loops)
        self._saved_defaults = saved.for_model(self._family.has_added_gate)

    def weights_digest(self) -> str:
        """A digest of the checkpoint's weights without any adapter, which tells one base from another."""
        return weights_digest(self, self._targets)

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        exit_rule: str | None = None,
        exit_threshold: float | None = None,
        max_loops: int | None = None,
    ) -> None:
        """Write a folder that `LLM` loads, with the tokenizer of the checkpoint `tokenizer`, or else the loaded one.

        The last three become the folder's defaults for requests. Those left out stay as they were loaded.
        """
        checked_defaults(self._family, defaults := self._saved_defaults.updated(exit_rule, exit_threshold, max_loops))
        path, tokenizer_files = Path(folder).expanduser(), self._tokenizer_files
        if tokenizer is not None:
            tokenizer_files = files.read_tokenizer_files(found := locate(tokenizer, weights=False), base_folder(found))
            if "tokenizer.json" not in tokenizer_files:
                raise CheckpointError(f"{tokenizer} has no tokenizer.json")
        config = dict(self._family.config_to_save(self.checkpoint_config))
        config.pop(MERGED_MARK, None)
        if hasattr(self, "peft_config"):
            if self._source is not None and path.resolve() == self._source.folder.resolve():
                raise CheckpointError(
                    f"{folder} is the adapter's base, so a saved adapter would be added twice. Save to another folder"
                )
            config[MERGED_MARK] = True
        others = defaults.saved_in(self._code_files | tokenizer_files, config)
        files.write_checkpoint(path, self, config, others, self._targets)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT sets it on the model that it has just adapted
            for config in value.values():
                adapters.check_peft_config(config, self._family.aliases)
            if self._source is not None:
                self._source.check_as_base(self.checkpoint_config, self.weights_digest())
            self._base_changes = BaseChanges(self, self._targets)
            adapters.complete_configs(value, self._source, self.checkpoint_config, anew=True)
            if self._source is not None and self._family.has_added_gate and not self._source.stated.get(ADD_GATE):
                unfreeze(self, GATE_WEIGHTS)  # PEFT has frozen the new gate with the base
        super().__setattr__(name, value)

    def prepare_adapters_for_saving(self, *_: object) -> None:
        """Runs before `state_dict`, which is all that PEFT calls when it saves an adapter."""
        if not (configs := getattr(self, "peft_config", None)):
            return
        self._follow_adapters(configs)
        changes = self._base_changes.weights(self)
        is_embedding_changed = type(self.get_input_embeddings()) is not nn.Embedding or (
            f"{self._embedding}.weight" in changes
        )
        for config in configs.values():
            config.base_changes = changes
            if self._family.aliases and is_embedding_changed:
                config.ensure_weight_tying = True

    def _follow_adapters(self, configs: dict[str, Any]) -> None:
        """PEFT does not tell the model when another adapter is added, or when a weight is unfrozen."""
        adapters.complete_configs(configs, self._source, self.checkpoint_config, anew=False)
        self._base_changes.note_unfrozen(self)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if name == "prepare_inputs_for_generation":  # PEFT looks it up for `task_type="CAUSAL_LM"`
            raise AttributeError(f"a TrainableModel has no {name}: leave task_type out of PEFT's config")
        return super().__getattr__(name)

    def enable_input_require_grads(self) -> None:
        """Does nothing, since gradients reach the adapters anyway. Without it, PEFT would hook the embedding."""

    def get_input_embeddings(self) -> nn.Module:
        return self.get_submodule(self._embedding)

    def get_output_embeddings(self) -> nn.Module | None:
        """The head's module, or None if the head is tied to the embedding."""
        return None if self._head is None else self.get_submodule(self._head)

    def forward(
        self,
        prompt_ids: Prompts,
        completion_ids: Rows = None,
        exit_depths: Rows = None,
        temperature: Temperatures | None = None,
        *,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        entropy: bool = False,
        per_loop: bool = False,
    ) -> Scores | DetailedScores:
        """The log-probability of each generated token, with every position run to the depth that it had.

        The first list holds the engine's outputs, whose samples each get a row and are scored as they were drawn. An
        entry may also be the outputs of an episode's turns, or an `output.continuation()`. Or else each of three lists
        has an entry per sample: its `prompt_token_ids`, `token_ids` and `exit_depths`, where 0 marks a given token.

        `sampling_params` says how tokens were drawn. `temperature` scores them without any filter, penalty or mask.
        """
        if completion_ids is None and exit_depths is None:
            entries = inputs.read_episodes(self._shape, prompt_ids)
        else:
            entries = [[each] for each in inputs.read_rollouts(self._shape, prompt_ids, completion_ids, exit_depths)]
        samples, temperatures = settings.resolve(entries, temperature, sampling_params, self._shape.vocab_size)
        packing = pack(samples)
        size = len(samples), max(len(each.tokens) - each.prompt_length for each in samples)
        dtype = self.engine_dtype or auto_dtype(self.checkpoint_config, self._weight.device)
        if self.engine_dtype is None and self._weight.dtype == torch.float64:
            dtype = torch.float64
        with torch.autocast(self._weight.device.type, enabled=False):
            flat = self._score(self._spec(dtype), samples, packing, temperatures, entropy, per_loop)
        places = torch.from_numpy(packing.sample[packing.scored].astype(np.int64) * size[1] + packing.columns)

        def spread(values: Tensor) -> Tensor:
            padded = values.new_zeros(size[0] * size[1], *values.shape[1:])
            return padded.index_copy(0, places.to(values.device), values).view(*size, *values.shape[1:])

        scores = DetailedScores._make(None if each is None else spread(each) for each in flat)
        return scores if entropy or per_loop else Scores(scores.logprobs, scores.mask)

    def unroll(self, tokens: Tensor, exit_threshold: float | Tensor = 1.0) -> Unrolled:
        """Every loop of every position, in plain PyTorch, for a loss on the gate. `tokens` is [sample, position].

        A position exits where the gate reaches its `exit_threshold`: one number, or a tensor shaped like `tokens`.
        1 turns the gate off, as in a prompt. Later positions see the KV that it exited with, but its own loops go on.
        """
        tokens, loops = inputs.token_matrix(self._shape, tokens, self._weight.device), self._shape.num_loops
        thresholds, spec = inputs.thresholds(exit_threshold, tokens).flatten(), self._spec(self._weight.dtype)
        if spec.gate is None and (thresholds != 1).any():
            raise InvalidRequestError(f"exit_threshold must be 1, since {type(self._family).__name__} has no gate")
        packing = pack_matrix(tokens.cpu().numpy().astype(np.int32), loops)
        run = Pass(spec, packing, [1.0] * len(tokens), self.seed)
        run.start()
        exited, survival = torch.zeros_like(thresholds, dtype=torch.bool), torch.ones_like(thresholds)
        states, gates, depths = [], [run.states[:, :0]], torch.zeros_like(tokens).flatten()
        for done in range(loops):
            run.loop(run.rows(exited=exited if done and spec.gate else None))
            states.append(run.states)
            depths = depths + ~exited
            if spec.gate is not None:
                gates.append(run.gate_logits(spec.gate)[:, None])
                survival = gate_survival(survival, gates[-1].detach()[:, 0])
                exited = exited | rule_holds(torch.full_like(depths, ExitRule.GATE), 1 - survival, thresholds)
        if spec.has_coda:
            run.finish()
            states = [*(run.read_out(each, np.concatenate(packing.tables)) for each in states[:-1]), run.states]
        by_position = run.logits(torch.stack(states, 1)), torch.cat(gates, 1), depths
        return Unrolled(*(each.view(*tokens.shape, *each.shape[1:]) for each in by_position))

    @property
    def _weight(self) -> Tensor:
        return next(self.get_input_embeddings().parameters())

    def _spec(self, dtype: torch.dtype) -> LoopSpec:
        refuse_skipped_work(self, self._targets)
        if configs := getattr(self, "peft_config", None):
            self._follow_adapters(configs)
        return build_spec(self, self._family, dtype, self._weight.device)

    def _score(
        self,
        spec: LoopSpec,
        samples: list[inputs.Sample],
        packing: Packing,
        temperatures: list[float],
        entropy: bool,
        per_loop: bool,
    ) -> DetailedScores:
        """Flat scores, with one entry for each position in `packing.scored`."""
        device, scored = spec.embedding.device, packing.scored
        mask = torch.ones(len(scored), dtype=torch.bool, device=device)
        if not len(scored):
            nothing = spec.embedding[:0, 0].float()
            by_loop = (nothing[:, None], nothing[:, None] if spec.gate else None, mask[:, None]) if per_loop else ()
            return DetailedScores(nothing, mask, nothing.detach() if entropy else None, *by_loop)
        is_exact = spec.embedding.dtype != torch.float64  # the engine has no such kernels
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            ops, sampler = choose_platform(device).ops if is_exact else reference, None
            if any(sample.turns for sample in samples):
                sampler = Sampler(ops, samples, packing, spec.shape.vocab_size, device)
            arguments = spec, packing, temperatures, self.seed, sampler
            run = ExactPass(ops, *arguments) if is_exact else Pass(*arguments)
            return _run(run, spec, packing, mask, entropy, per_loop)


def _checked_family(config: object) -> Model:
    """Refuses a model that has no backward pass."""
    if not isinstance(config, Mapping):
        wanted = "a mapping (from_pretrained takes a checkpoint's name)"
        raise Checker(CheckpointError).refuse("config", wanted, config)
    family = model_from_config(config)
    spec = family.build(WeightMap(on_meta, torch.float32))
    if len(spec.stages_in(Phase.CORE)) > 1 or spec.shape.prefix_lm:
        raise CheckpointError(
            f"{type(family).__name__} models cannot be trained: "
            "inner loops, and prompts that attend both ways, have no backward pass"
        )
    if others := {type(block.branch) for block in spec.blocks} - set(BRANCHES):
        raise CheckpointError(
            f"{type(family).__name__} models cannot be trained: "
            f"their {' and '.join(sorted(kind.__name__ for kind in others))} layers have no backward pass"
        )
    return family


def _read_dtype(name: str, dtype: object) -> torch.dtype:
    """A dtype, or its name as in "bfloat16"."""
    for each in _DTYPES:
        if dtype in (each, str(each), str(each).removeprefix("torch.")):
            return each
    raise Checker(ConfigError).refuse(name, "one of " + ", ".join(map(str, _DTYPES)), dtype)


def _run(run: Pass, spec: LoopSpec, packing: Packing, mask: Tensor, entropy: bool, per_loop: bool) -> DetailedScores:
    scored, depths, loops = packing.scored, packing.loops[packing.scored], int(packing.loops.max())
    index, early, gates = run.rows(scored).index, [], []
    run.start()
    for loop in range(1, loops + 1):
        run.loop(run.rows(np.flatnonzero(packing.loops >= loop).astype(np.int32)))
        if per_loop and len(going_on := scored[depths > loop]):
            # A coda attends to the final codas of earlier positions, so it can read these states only at the end.
            early.append(
                run.states.index_select(0, run.rows(going_on).index) if spec.has_coda else run.score(going_on)[0]
            )
        if per_loop and spec.gate is not None:
            gates.append(run.gate_logits(spec.gate)[index])
    run.finish()
    logprobs, entropies = run.score(scored, entropy)
    if not per_loop:
        return DetailedScores(logprobs, mask, entropies)

    ran = torch.from_numpy(depths[:, None] > np.arange(loops)).to(mask.device)
    columns = [logprobs] * loops
    for done, values in enumerate(early):
        if spec.has_coda:
            going_on = scored[depths > done + 1]
            values = run.score_states(run.read_out(values, going_on), going_on)[0]
        columns[done] = logprobs.masked_scatter(ran[:, done + 1], values)
    gate_logits = torch.stack(gates, 1) * ran if gates else None
    return DetailedScores(logprobs, mask, entropies, torch.stack(columns, 1) * ran, gate_logits, ran)
