"""The figures after a run: speed, mean loops and the KV saved."""

from typing import TYPE_CHECKING

from rich.filesize import decimal

from loopserve.batch.messages import count
from loopserve.batch.tally import Tally

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


def figures(tally: Tally, engine: "EngineProtocol", *, brief: bool = False) -> list[str]:
    seconds = max(tally.seconds, 1e-9)
    speed = f"{count(tally.tokens, 'token')} in {seconds:.2f} s, {tally.tokens / seconds:,.1f} tokens/s"
    if not tally.positions:
        return [speed] if brief else [speed, "No mean loops or KV saved: both count from an answer's second token"]
    limit = round(tally.full_loops / tally.positions, 2)  # a mean, since each prompt may set max_loops
    loops = f"mean loops {tally.loops / tally.positions:.2f} of {limit:g}"
    used, full = (engine.info.shape.passes.of(total, tally.positions) for total in (tally.loops, tally.full_loops))
    if limit == 1:
        return [speed] if brief else [speed, loops, "KV saved 0%: with one loop there is none to skip"]
    if engine.config.kv_layout == "copy":
        saved, detail = "KV saved 0%", ": --kv-layout copy stores the skipped loops too"
    else:
        sizes = " vs ".join(decimal(records * engine.info.record_bytes) for records in (used, full))
        saved, detail = f"KV saved {1 - used / full:.0%}", f" on generated tokens ({sizes} at {limit:g} loops each)"
    return [speed, loops, saved if brief else saved + detail]
