"""What callers may ask of an engine, whether it runs on one device, is sharded over several, or is replicated."""

import os
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from loopserve.config import EngineConfig
from loopserve.engine.request import Request
from loopserve.outputs import EngineStats, RequestOutput
from loopserve.planning.loop_defaults import LoopDefaults
from loopserve.planning.shapes import Capacity, ModelShape
from loopserve.sampling_params import SamplingParams
from loopserve.text import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor, nn

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with one of `prompt`, `prompt_token_ids` and `messages`, and maybe `cache_salt`.

With a `completion`, as text or token ids, the request scores that. Token ids may come with `prompt_exit_depths`.
"""
NamedTensors: TypeAlias = "nn.Module | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor] | str | os.PathLike[str]"


@dataclass(frozen=True)
class ModelInfo:
    """What was loaded, as far as checking requests and showing results need it. It has no tensors."""

    shape: ModelShape
    capacity: Capacity
    record_bytes: int
    loop_defaults: LoopDefaults
    tokenizer: Tokenizer | None
    eos: frozenset[int]
    runs_ahead: bool
    """Whether the device has more ticks queued while the host reads one."""
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The settings that `generation_config="auto"` has taken from the checkpoint."""
    tokenizer_folder: Path | None = None
    raw_logprobs: bool = True

    @property
    def exit_rule(self) -> str:
        """The default rule, which may be "none"."""
        return self.loop_defaults.exit_rule

    @property
    def exit_threshold(self) -> float:
        return self.loop_defaults.exit_threshold

    @property
    def exit_rules(self) -> tuple[str, ...]:
        return self.loop_defaults.exit_rules


class EngineProtocol(Protocol):
    """Any thread may call any method. Calls take turns."""

    config: EngineConfig
    """The options, with `max_num_seqs` and `max_num_batched_tokens` filled in if none were given."""
    info: ModelInfo
    tokenizer: Tokenizer | None
    num_loops: int
    """The default of `max_loops`."""
    loop_limit: int
    """The most that `max_loops` may be."""
    max_model_len: int

    def generate(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]
    ) -> Generator[RequestOutput, None, None]:
        """Check all prompts, run them, and yield their final outputs in order. `step` never returns these."""

    def settings_for(self, prompt: Prompt, params: SamplingParams | None) -> SamplingParams:
        """A copy of the settings, or the defaults, with a seed. Requests draw seeds in the order of these calls."""

    def prepare_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> Request:
        """Tokenise and check. This queues nothing, and so does not wait for its turn."""

    def submit(self, request: Request) -> None:
        """Queue a request. Its id is free again once it is aborted, or `step` has returned it as finished."""

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """`prepare_request`, then `submit`."""

    def check_request(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Raise what `add_request` would raise for this prompt, and queue nothing."""

    def abort_request(self, request_id: str) -> RequestOutput | None:
        """End a request and return its last output, which `step` will not repeat. None if there is no such request."""

    def has_unfinished_requests(self) -> bool: ...

    def step(self, before_wait: Callable[[], None] | None = None) -> list[RequestOutput]:
        """Do some work, and return the requests that have new output.

        `before_wait` is called once the device has been given its work, which is the best moment to wake a thread.
        """

    def drain(self) -> list[RequestOutput]:
        """Like `step`, but it only waits for the work that is already on the device. It also works while suspended."""

    @property
    def is_suspended(self) -> bool: ...

    def suspend(
        self,
        mode: str = "offload",
        *,
        weights: str | None = None,
        keep_graphs: bool = True,
        prefix_cache_bytes: int = 2**30,
    ) -> None:
        """Stop between two ticks, and hand memory back. Requests can still be added and aborted.

        `mode` says what becomes of KV: "persist" leaves it in place, "offload" moves what is in use to host memory,
        with up to `prefix_cache_bytes` of cached prefixes, and "recompute" drops it. `weights` is "keep", "offload"
        or "discard"; by default they stay under "persist" and are offloaded otherwise.
        """

    def resume(self, tags: Collection[str] | None = None) -> None:
        """Take memory back: all of it, or only "weights" or "kv_cache". If it is not free, nothing changes."""

    def update_weights(self, named_tensors: NamedTensors, keep_kv: bool = False) -> None:
        """Overwrite some or all weights, by their checkpoint names. Suspended weights are woken first.

        A PEFT model, or the folder of an adapter, gives its base's weights with the adapter merged in.
        The prefix cache is emptied. Open requests keep their tokens, and their KV is rebuilt under the new weights.
        With `keep_kv` they go on with the KV of the old weights, for as long as they are not preempted.
        """

    @property
    def weights_complete(self) -> bool:
        """False after a suspend that discarded them or an update that failed part way, until all are written."""

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests keep the records that they use."""

    def stats(self) -> EngineStats: ...

    def check_health(self) -> None:
        """Raise `EngineStateError` if the engine has failed or is closed. It does not wait for its turn."""

    def close(self) -> None:
        """Drop all requests and release all memory. Safe in any state, and more than once."""
