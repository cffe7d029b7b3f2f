"""Scores tokens under the filters, penalties and masks that they were drawn with, on the engine's own sampler.

Each row of logits gets a slot of its own, whose fields are those that the engine gave the row's request.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from loopserve.errors import InvalidRequestError
from loopserve.layers.linear import Linear
from loopserve.ops import Ops, limits
from loopserve.ops.reference.sampler import filtered, with_penalties
from loopserve.ops.state import Bucket, Counts, DeviceState, Masks, Rows, Slots
from loopserve.planning.plan import NO_RECORDS, SAMPLE, Ints, NewSequence
from loopserve.planning.shapes import Capacity
from loopserve.sampling_params import MAX_ALLOWED_TOKEN_IDS, MAX_LOGIT_BIAS
from loopserve.scheduler.episodes import as_preempted
from loopserve.training.blocks import project, widen
from loopserve.training.inputs import Sample, Turn
from loopserve.training.packing import Packing
from loopserve.worker.workspace import DECLARED, report_header, view_report

SORTED_LOGITS = 2**25  # the logits that the filters sort at a time
_ALIGNED_ROWS = 16  # Triton compiles a kernel anew for each alignment, and may then sum in another order


class Sampler:
    def __init__(
        self, ops: Ops, samples: Sequence[Sample], packing: Packing, vocab_size: int, device: torch.device
    ) -> None:
        self._ops, self._packing, self._device, self._words = ops, packing, device, -(-vocab_size // 32)
        turns = [turn for sample in samples for turn in sample.turns]
        self._turn, self._number = np.zeros((2, len(packing.token)), np.int64)
        self._turn[packing.scored] = np.repeat(np.arange(len(turns)), [len(turn.tokens) for turn in turns])
        self._number[packing.scored] = np.arange(len(packing.scored))
        self._tables = {name: table.to(device) for name, table in _slot_tables(turns).items()}
        self._has_repetition = any(turn.setup.group.params.repetition_penalty != 1 for turn in turns)
        is_constrained = any(turn.setup.group.is_constrained for turn in turns)
        self._masks = _grammar_masks(turns, self._words) if is_constrained else None

    @torch.no_grad()
    def score(self, logits: Tensor, positions: Ints) -> tuple[Tensor, ...]:
        """From these positions' float32 logits: the targets' log-probabilities, the entropies, and the kept tokens.

        The last has a bit for each token. A target that top-k, top-p or min-p drops counts as kept all the same.
        """
        step = max(1, SORTED_LOGITS // logits.shape[1] // _ALIGNED_ROWS) * _ALIGNED_ROWS
        blocks = [self._score(logits[at : at + step], positions[at : at + step]) for at in range(0, len(logits), step)]
        return tuple(map(torch.cat, zip(*blocks, strict=True)))

    def _score(self, logits: Tensor, positions: Ints) -> tuple[Tensor, Tensor, Tensor]:
        state, targets = self._state(logits, positions), self._indices(self._packing.target[positions])
        self._ops.apply_penalties(state)
        self._ops.sample(state)
        penalised = _penalised(state)
        penalised = (penalised - penalised.amax(1, keepdim=True)).nan_to_num(0, neginf=-torch.inf)
        tempered = penalised.gather(1, targets[:, None]) * state.slots.inverse_temperature[:, None]
        if len(barred := tempered.isneginf().nonzero()):
            position = positions[int(barred[0, 0])]
            raise InvalidRequestError(
                f"sample {self._packing.sample[position]} has the token {self._packing.target[position]}, which its "
                "allowed_token_ids, min_tokens or constraint rules out. It was not drawn with these settings"
            )
        kept = filtered(state, state.rows.slot, penalised)
        entropy = torch.special.entr(kept.softmax(1)).sum(1)
        widened = tempered[:, 0] - kept.scatter_(1, targets[:, None], tempered).logsumexp(1)
        logprobs = state.report.logprob[: len(positions)]
        return torch.where(logprobs.isneginf(), widened, logprobs), entropy, _pack_bits(kept > -torch.inf)

    def logprobs(self, head: Linear, states: Tensor, kept: Tensor, positions: Ints) -> Tensor:
        """The same log-probabilities from the head's input, with the gradient of a softmax over the `kept` tokens."""
        logits = widen(project(states, head))
        with torch.no_grad():
            state = self._state(logits.detach(), positions)
            slopes = self._slopes(state) if self._has_repetition else 1
            penalised = self._apply_penalties(state)
            penalised = penalised.masked_fill(~_unpack_bits(kept)[:, : logits.shape[1]], -torch.inf)
        tempered = (penalised + (logits - logits.detach()) * slopes) * state.slots.inverse_temperature[:, None]
        return -F.cross_entropy(tempered, self._indices(self._packing.target[positions]), reduction="none")

    def _slopes(self, state: DeviceState) -> Tensor:
        """The factor by which the repetition penalty scales each logit. All other penalties only add to it."""
        zero = torch.zeros_like(state.slots.presence_penalty)
        scaling = state.slots._replace(presence_penalty=zero, frequency_penalty=zero)
        scaled = self._apply_penalties(replace(state, slots=scaling))
        unscaled = self._apply_penalties(replace(state, slots=scaling._replace(repetition_penalty=zero + 1)))
        return (scaled / unscaled).nan_to_num_(1)

    def _apply_penalties(self, state: DeviceState) -> Tensor:
        self._ops.apply_penalties(state)
        return _penalised(state)

    def _state(self, logits: Tensor, positions: Ints) -> DeviceState:
        """Only what the sampler's operations read. Each row is forced to take its target."""
        count, turn = len(positions), self._indices(self._turn[positions])
        tables = {name: table[turn] for name, table in self._tables.items()}
        slots = Slots._make(tables.pop(f"slots.{name}") for name in Slots._fields)
        index = torch.arange(count, dtype=torch.int32, device=self._device)
        zeros, place = torch.zeros_like(index), self._indices(self._packing.place[positions]).int()
        rows = Rows._make([zeros] * len(Rows._fields))
        room = count + -count % _ALIGNED_ROWS
        capacity = Capacity(slots=room, positions=0, loops=0, prefill_rows=0, records=0, copies_kv=False)
        report = view_report(index.new_zeros(report_header(capacity) + room * limits.RESULT_WORDS), capacity)
        report.logit_rows.fill_(count)
        report.row[:count] = index
        words = index.new_empty(count, 1, self._words)
        if self._masks is not None:
            words[:, 0] = torch.from_numpy(self._masks[self._number[positions]])
        used: dict[str, Any] = {
            **tables,
            "slots": slots,
            "bucket": Bucket(count, prompts=False),
            "processed_logprobs": True,
            "counts": Counts._make([zeros[0]] * len(Counts._fields)),
            "rows": rows._replace(slot=index, penalised_row=index, position=place, task=zeros + SAMPLE),
            "report": report,
            "masks": Masks(zeros, words),
            "mask_copies": torch.empty_like(words[:, 0]),
            "logits": logits.contiguous(),
            "penalised_logits": logits.new_empty(logits.shape),
        }
        return DeviceState(**{field.name: None for field in fields(DeviceState)} | used)  # type: ignore[arg-type]

    def _indices(self, values: Any) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self._device, non_blocking=True)


def _penalised(state: DeviceState) -> Tensor:
    return with_penalties(state, state.logits, state.rows.slot, state.slots.has_penalties != 0)


def _slot_tables(turns: Sequence[Turn]) -> dict[str, Tensor]:
    """What admission would write to a slot, with a line for each turn."""
    groups = [as_preempted(replace(turn.setup.group, forced=np.array(turn.tokens, np.int32))) for turn in turns]
    sequences = [NewSequence(0, group, 0, group.prompt, NO_RECORDS) for group in groups]
    widths = {
        **{f"slots.{name}": 0 for name in Slots._fields},
        "stops": limits.STOP_WIDTH,
        "bias_tokens": MAX_LOGIT_BIAS,
        "bias_values": MAX_LOGIT_BIAS,
        "allowed_tokens": MAX_ALLOWED_TOKEN_IDS,
        "history": max(len(group.prompt) + len(group.forced) for group in groups),
    }
    tables = {}
    for name, width in widths.items():
        buffer = DECLARED[name]
        assert buffer.initial is not None
        lines = np.zeros((len(turns), width or 1), np.float32 if buffer.dtype == torch.float32 else np.int32)
        for line, values in zip(lines, map(buffer.initial, sequences), strict=True):
            line[: np.size(values)] = values
        tables[name] = torch.from_numpy(lines if width else lines[:, 0])
    tables["slots.logprobs"].fill_(-1)  # the likeliest tokens are not wanted
    return tables


def _grammar_masks(turns: Sequence[Turn], words: int) -> Ints:
    """The mask under which each token was drawn. It is unset for a turn without a constraint."""
    masks = np.zeros((sum(len(turn.tokens) for turn in turns), words), np.int32)
    lines: Iterator[Ints] = iter(masks)
    for turn in turns:
        (matcher,) = turn.setup.matchers(1)
        for previous, line in zip([None, *turn.tokens[:-1]], lines, strict=False):
            if matcher is not None:
                if previous is not None:
                    matcher.advance(previous)
                line[:] = np.frombuffer(matcher.mask, np.int32, words)
    return masks


def _bit_values(device: torch.device) -> Tensor:
    return torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)


def _pack_bits(flags: Tensor) -> Tensor:
    octets = F.pad(flags.to(torch.uint8), (0, -flags.shape[1] % 8)).unflatten(1, (-1, 8))
    return torch.sum(octets * _bit_values(flags.device), 2, dtype=torch.uint8)


def _unpack_bits(bits: Tensor) -> Tensor:
    return (bits[..., None] & _bit_values(bits.device)).flatten(1) != 0
