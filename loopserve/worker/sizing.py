"""How many slots, positions and records fit the memory at hand."""

from dataclasses import replace

from loopserve.config import DEFAULT_BATCHED_TOKENS, DEFAULT_NUM_SEQS, LARGE_CARD_NUM_SEQS, EngineConfig
from loopserve.errors import ConfigError, DeviceMemoryError
from loopserve.layers.kv_cache import KVCache
from loopserve.planning.shapes import MAX_DRAFT_WIDTH, Capacity, ModelShape
from loopserve.worker.memory import measure
from loopserve.worker.platform import Platform
from loopserve.worker.workspace import Workspace

MAX_RECORDS = 2**31 - 2
MOST_HALVINGS = 3
LARGE_CARD_BYTES = 48 * 2**30  # for KV and buffers
MORE_SLOTS_SHARE = 0.02  # of that, at most, for the page tables and state of a large card's further slots
HISTORY_SHARE = 1 / 16  # of the memory for KV and buffers, at most, for the history of short convolutions
MAX_WHOLE_PROMPT = 8192  # by default, in a model whose prompts attend both ways
KEPT_LOGITS_BYTES = 128 * 2**20  # samples that need more wait for their turn


class NoRoomForKv(DeviceMemoryError):
    """Has the least bytes that would be needed beside the weights."""

    def __init__(self, buffers: int, kv: int) -> None:
        super().__init__("out of memory: nothing is left for KV after the weights and buffers")
        self.buffers, self.kv = buffers, kv


def obstacle_to_speculation(config: EngineConfig, shape: ModelShape) -> str | None:
    obstacles = (
        (shape.mamba.layers, "a rejected draft would overwrite the state of this model's Mamba layers"),
        (
            config.pipeline_parallel_size > 1,
            "speculation does not run in a pipeline (pipeline_parallel_size is above 1)",
        ),
    )
    return next((reason for applies, reason in obstacles if applies), None)


def max_draft_width(config: EngineConfig, shape: ModelShape, platform: Platform) -> int:
    reason = obstacle_to_speculation(config, shape)
    if config.speculate and reason:
        raise ConfigError(f"speculate cannot be turned on: {reason}")
    wanted = platform.speculates if config.speculate is None else config.speculate
    return MAX_DRAFT_WIDTH if wanted and not reason else 1


def _default_slots(config: EngineConfig, shape: ModelShape, platform: Platform, budget: int) -> int:
    budget = min(budget, config.kv_cache_memory_bytes or budget)
    tables = shape.passes.of(shape.loop_limit) + 2  # a page table for each pass, the history and the trace
    slot_bytes = 4 * tables * (config.max_model_len or shape.max_positions) + shape.mamba.slot_bytes
    are_cheap = (LARGE_CARD_NUM_SEQS - DEFAULT_NUM_SEQS) * slot_bytes <= MORE_SLOTS_SHARE * budget
    return LARGE_CARD_NUM_SEQS if platform.has_graphs and budget >= LARGE_CARD_BYTES and are_cheap else DEFAULT_NUM_SEQS


def plan_capacity(
    config: EngineConfig, kv_cache: KVCache, platform: Platform, held: int, reserved: int = 0
) -> Capacity:
    """`held` is the size of the weights, which are already loaded. `reserved` bytes are still to be taken."""
    shape, record_bytes = kv_cache.shape, kv_cache.record_bytes
    budget, loops = platform.kv_budget(held, config.gpu_memory_utilization), shape.records_per_token
    chooses_slots, chooses_rows = config.max_num_seqs is None, config.max_num_batched_tokens is None
    slots = config.max_num_seqs or _default_slots(config, shape, platform, budget)
    if chooses_slots and shape.mamba.slot_bytes:  # the slots' state may take half the memory
        slots = max(1, min(slots, budget // 2 // shape.mamba.slot_bytes))
    draft_width = max_draft_width(config, shape, platform)
    if chooses_slots and shape.history_size:
        entries = shape.passes.of(shape.loop_limit) * shape.history_entries(draft_width)
        slot_bytes = entries * shape.history_size * kv_cache.dtype.itemsize
        slots = max(1, min(slots, int(HISTORY_SHARE * budget) // slot_bytes))
    longest = Capacity(
        slots=slots,
        positions=config.max_model_len or shape.max_positions,
        loops=shape.passes.of(shape.loop_limit),
        prefill_rows=config.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS,
        records=MAX_RECORDS,
        copies_kv=config.kv_layout == "copy",
        draft_width=draft_width,
        kept_logits=min(slots * shape.loop_limit, max(shape.loop_limit, KEPT_LOGITS_BYTES // (4 * shape.vocab_size))),
        **kv_cache.layout,
    )

    on_top = 0 if longest.copies_kv else longest.spare_records  # like the scratch record, so that the budget holds KV
    least_pool = (loops + longest.spare_records - on_top) * record_bytes

    def within(budget: int) -> Capacity:
        records = max(0, budget // record_bytes) + on_top
        capacity = replace(longest, records=min(records, MAX_RECORDS // shape.sliding.pages))
        if config.max_model_len is None:
            capacity = replace(capacity, positions=max(1, min(capacity.positions, capacity.tokens_in_pool(loops))))
        if shape.prefix_lm and chooses_rows:  # a prompt must fit one tick
            rows = max(capacity.prefill_rows, min(capacity.positions, MAX_WHOLE_PROMPT))
            capacity = replace(capacity, prefill_rows=rows)
        return capacity

    if config.kv_cache_memory_bytes is not None:
        capacity = within(config.kv_cache_memory_bytes)
        if capacity.tokens_in_pool(loops) < 2:
            raise ConfigError(
                f"kv_cache_memory_bytes ({config.kv_cache_memory_bytes}) is too small for one token: "
                f"the least is {least_pool}"
            )
        return capacity

    def buffer_bytes(capacity: Capacity) -> int:
        return measure(lambda allocate: Workspace(allocate, kv_cache, capacity)) + reserved

    def left_for_kv(capacity: Capacity) -> int:
        return platform.kv_budget(held, config.gpu_memory_utilization, buffer_bytes(capacity))

    for _ in range(MOST_HALVINGS):  # on a small card, the default batch's buffers would crowd out the KV
        if left_for_kv(within(budget)) >= budget // 2:
            break
        if longest.draft_width > 1:  # the halvings leave at least 2
            longest = replace(longest, draft_width=longest.draft_width // 2)
        if chooses_slots:
            longest = replace(longest, slots=max(1, longest.slots // 2))
        if chooses_rows:
            longest = replace(longest, prefill_rows=longest.prefill_rows // 2)
    if not config.speculate and left_for_kv(within(budget)) < budget // 4:
        longest = replace(longest, draft_width=1)
    budget = left_for_kv(planned := within(budget))
    useful = max(longest.slots, 16) * longest.positions * longest.loops * record_bytes
    capacity = within(min(budget, useful))
    if capacity.tokens_in_pool(loops) < 2:
        raise NoRoomForKv(buffer_bytes(planned), least_pool)
    return capacity
