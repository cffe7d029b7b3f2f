"""Allocates every device buffer other than weights and KV, from its declaration in `ops.state`."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Annotated, Any, NamedTuple, get_args

import torch
from torch import Tensor

from loopserve.errors import ConfigError
from loopserve.layers.kv_cache import KVCache
from loopserve.layers.weights import Allocate
from loopserve.ops import limits
from loopserve.ops.buffers import Buffer, Fate, declarations
from loopserve.ops.state import Bucket, DeviceState, Masks, TickReport
from loopserve.planning.plan import DecodeReport
from loopserve.planning.shapes import MAMBA_CHUNK, Capacity
from loopserve.sampling_params import MAX_ALLOWED_TOKEN_IDS, MAX_LOGIT_BIAS, MAX_LOGPROBS

STAGING_BYTES = 64 * 2**20
STAGING_PAGES = 512
_REPORT_SCALARS = TickReport._fields.index("slot")


class Transfers(NamedTuple):
    """The device's side of the traffic with the host."""

    command_turn: Annotated[Tensor, Buffer("1", fate=Fate.ZEROED)]  # which pinned buffer comes next
    report_turn: Annotated[Tensor, Buffer("1", fate=Fate.ZEROED)]
    commands: Annotated[Tensor, Buffer("1 command_words")]
    report: Annotated[Tensor, Buffer("report_words")]
    staging: Annotated[Tensor, Buffer("staged_pages page_words")]  # for pages on their way to or from the host


DECLARED = dict(
    [*declarations(DeviceState), *((f"transfers.{name}", buffer) for name, buffer in declarations(Transfers))]
)


def buffer_sizes(kv_cache: KVCache, capacity: Capacity) -> dict[str, int]:
    """The names that a buffer's shape can use."""
    shape, mamba, page_bytes = kv_cache.shape, kv_cache.shape.mamba, kv_cache.page_bytes
    slides, sums = bool(capacity.sliding_window), shape.mixing.loop_sums + shape.mixing.prelude_sums
    profiles = shape.relative.profiles
    row_parts = min(limits.MAX_PARTS, -(-capacity.positions // limits.MIN_SPAN))
    loop_entry = limits.LOOP_HEADER + 2 * MAX_LOGPROBS + shape.hidden_size + 2 * capacity.loops
    model = "hidden_size intermediate_size vocab_size num_heads num_kv_heads head_dim query_size"
    engine = "slots positions loops rows records_per_row decode_positions kept_logits"
    return {
        **{name: getattr(shape, name) for name in model.split()},
        **{name: getattr(capacity, name) for name in engine.split()},
        "hidden_rows": capacity.decode_positions + 1 + capacity.prefill_rows,
        "penalised_rows": capacity.slots + capacity.decode_rows * (capacity.draft_width > 1),
        "carried_size": shape.hidden_size * (sums or (2 if shape.has_coda or shape.has_inner_state else 1)),
        "query_and_gate_size": shape.query_size + shape.gate_size,
        "loop_input_size": shape.hidden_size * (shape.loop_limit > 1 and not shape.has_coda),
        "coda_size": shape.hidden_size * shape.has_coda,
        "mask_words": -(-shape.vocab_size // 32),
        "kept_size": shape.vocab_size + limits.KEPT_EXTRA,
        "adapter_size": 2 * shape.hidden_size * shape.has_coda,
        "rope_pairs": shape.head_dim // 2,
        "splits": limits.MAX_SPLITS,
        "experts": shape.experts.count,
        "expert_tallies": 2 * bool(shape.experts.count),
        "top_k": shape.experts.top_k,
        "expert_size": shape.experts.size,
        "sorted_rows": capacity.rows * shape.experts.top_k,
        "router_spans": -(-shape.hidden_size // limits.ROUTER_SPAN),
        "routed_blocks": -(-capacity.rows // limits.ROUTED_ROWS),
        "conv_reach": shape.conv_reach,
        "history_entries": shape.history_entries(capacity.draft_width),
        "history_size": shape.history_size,
        "mixed_size": shape.hidden_size * bool(sums),
        "closed_sums": shape.mixing.closed_sums,
        "gate_rank": shape.mixing.gate_rank,
        "gate_spans": -(-2 * shape.hidden_size // limits.GATE_SPAN),
        "query_side_size": (2 * shape.query_size + shape.num_heads * (profiles + 1)) * bool(profiles),
        "key_side_size": _aligned(shape.key_size + shape.num_kv_heads * (shape.conv_reach + 1)) * bool(profiles),
        "bias_extent": shape.relative.extent,
        "stop_width": limits.STOP_WIDTH,
        "bias_width": MAX_LOGIT_BIAS,
        "allowed_width": MAX_ALLOWED_TOKEN_IDS,
        "new_kv_size": 2 * shape.key_size * kv_cache.int8,
        "row_parts": row_parts,
        "parts": capacity.rows * row_parts,
        "upcoming": limits.UPCOMING_PARTS * limits.MIN_SPAN,
        "run_bounds": capacity.rows + 1,
        "mamba_layers": mamba.layers,
        "mamba_heads": mamba.heads,
        "mamba_head_dim": mamba.head_dim,
        "mamba_size": mamba.inner_size,
        "state_size": mamba.state_size,
        "taps": mamba.taps,
        "conv_size": mamba.convolved_size,
        "mamba_chunk": MAMBA_CHUNK,
        "mamba_input_size": mamba.input_size,
        "projected_size": mamba.projected_size,
        "report_words": report_header(capacity) + capacity.rows * limits.RESULT_WORDS + capacity.slots * loop_entry,
        "staged_pages": max(1, min(STAGING_BYTES // page_bytes, STAGING_PAGES)),
        "page_words": page_bytes // 4,
        "pages": capacity.pages_per_record * slides,
        "record_ids": _aligned(capacity.record_ids + 1) * slides,
        "sliding_rows": _aligned(capacity.rows) * slides,
        "sliding_parts": capacity.rows * row_parts * slides,
    }


def report_header(capacity: Capacity) -> int:
    """The words of a report before the results of its logit rows."""
    return _REPORT_SCALARS + len(DecodeReport._fields) * capacity.decode_rows


def view_report(words: Tensor, capacity: Capacity) -> TickReport:
    header, body = words[: report_header(capacity)], words[report_header(capacity) :]
    by_decode_row = header[_REPORT_SCALARS:].view(len(DecodeReport._fields), -1)
    results = body[: capacity.rows * limits.RESULT_WORDS].view(-1, limits.RESULT_WORDS)
    floats = results.view(torch.float32)
    row, token, rank, loops_run = results.T[:4]
    top_tokens, top_logprobs = results[:, 5 : 5 + MAX_LOGPROBS], floats[:, 5 + MAX_LOGPROBS :]
    by_logit_row = row, token, rank, loops_run, floats[:, 4], top_tokens, top_logprobs
    return TickReport._make([*header[:_REPORT_SCALARS], *by_decode_row, body, *by_logit_row])


def _aligned(words: int) -> int:
    """So that what follows starts on 16 bytes."""
    return words + -words % 4


def _shape(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(dim) if dim.isdigit() else sizes[dim] for dim in buffer.dims.split())


class Workspace:
    def __init__(self, allocate: Allocate, kv_cache: KVCache, capacity: Capacity) -> None:
        self.capacity, self._kv_cache = capacity, kv_cache
        sizes = buffer_sizes(kv_cache, capacity)
        writable = {name: buffer for name, buffer in DECLARED.items() if buffer.host_writes}
        # The scheduler keeps a tick's commands within these sizes.
        new_records = capacity.upload_positions * capacity.loops + capacity.decode_rows * capacity.records_per_row
        by_tick = sizes | {"record_ids": min(sizes["record_ids"], new_records)}
        uploaded = sizes | {"slots": 1, "positions": capacity.upload_positions}
        most_words = sum(
            prod(_shape(buffer, uploaded if "positions" in buffer.dims.split() else by_tick))
            for buffer in writable.values()
        )
        sizes["command_words"] = 1 + 2 * most_words

        lengths = [_aligned(prod(_shape(buffer, sizes))) for buffer in writable.values()]
        if sum(lengths) >= 2**31:
            raise ConfigError("the page tables would pass 2^31 entries: lower max_num_seqs or max_model_len")
        self.words = allocate((sum(lengths),), torch.int32)
        """All the buffers that the host writes to, end to end, so that a command is an address and a value."""
        padded = dict(zip(writable, self.words.split(lengths), strict=True))
        self.buffers: dict[str, Tensor] = {}
        for name, buffer in DECLARED.items():
            size, kind = _shape(buffer, sizes), buffer.dtype or kv_cache.dtype
            self.buffers[name] = (
                padded[name][: prod(size)].view(kind).view(size) if buffer.host_writes else allocate(size, kind)
            )
        self.transfers: Transfers = self._group(Transfers, "transfers")

    def device_state(self, pool: Tensor, masks: Masks, processed_logprobs: bool = False, seed: int = 0) -> DeviceState:
        """`pool` is the KV pool's bytes."""
        declared: dict[str, Any] = {}
        for name in dict.fromkeys(name.partition(".")[0] for name, _ in declarations(DeviceState)):
            annotation = DeviceState.__annotations__[name]
            kind = (get_args(annotation) or (annotation,))[0]
            declared[name] = self.buffers[name] if kind is Tensor else self._group(kind, name)
        return DeviceState(
            bucket=Bucket(self.capacity.rows, prompts=True),
            copies_kv=self.capacity.copies_kv,
            has_coda=self._kv_cache.shape.has_coda,
            processed_logprobs=processed_logprobs,
            seed=seed,
            draft_width=self.capacity.draft_width,
            sliding_window=self.capacity.sliding_window,
            prefix_lm=self._kv_cache.shape.prefix_lm,
            pool=self._kv_cache.pool(pool),
            pool_scales=self._kv_cache.scales(pool),
            masks=masks,
            report=view_report(self.transfers.report, self.capacity),
            **declared,
        )

    def address(self, name: str) -> int:
        """Where a buffer that the host writes to starts in `words`."""
        return int(self.buffers[name].storage_offset() - self.words.storage_offset())

    def span(self, group: str) -> Tensor:
        """The words of all the buffers in a group such as "slots", as one tensor."""
        first, *_, last = (name for name in DECLARED if name.startswith(f"{group}."))
        return self.words[self.address(first) : self.address(last) + self.buffers[last].numel()]

    def initialise(self, frequencies: Tensor, sliding_frequencies: Tensor | None = None) -> None:
        """Prepare memory that is new."""
        for name, buffer in DECLARED.items():
            if buffer.fate is Fate.ZEROED:
                self.buffers[name].zero_()
        self.buffers["frequencies"].copy_(frequencies)
        self.buffers["sliding.frequencies"].copy_(frequencies if sliding_frequencies is None else sliding_frequencies)
        torch.arange(self.capacity.rows, out=self.buffers["row_index"])

    def saved_views(self, lengths: Mapping[int, int], prefill_rows: int, kept_logits: int) -> Iterator[Tensor]:
        """What an offload must save, given the positions that each used slot can reach and the used rows."""

        def in_use(name: str, **extents: Any) -> Tensor:
            return self.buffers[name][tuple(extents.get(dim, slice(None)) for dim in DECLARED[name].dims.split())]

        for name, buffer in DECLARED.items():
            if not self.buffers[name].numel():
                continue
            if buffer.fate is Fate.SAVED_WITH_POOL:
                yield self.buffers[name]
            elif buffer.fate is Fate.SAVED and lengths:
                hidden_rows = self.capacity.decode_positions + 1 + prefill_rows
                yield in_use(name, hidden_rows=slice(hidden_rows), kept_logits=slice(kept_logits))
            elif buffer.fate is Fate.SAVED_BY_SLOT:
                yield from (in_use(name, slots=slot, positions=slice(length)) for slot, length in lengths.items())

    def _group(self, kind: Any, name: str) -> Any:
        return kind(*(self.buffers[f"{name}.{field}"] for field in kind._fields))
