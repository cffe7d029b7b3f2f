"""How rows are spread over a model's experts while it is measured."""

from loopserve.engine import Engine


def set_routing(engine: Engine, is_even: bool) -> None:
    """Let an idle engine's rows take the experts in turn, or follow the router. This restarts the count of reads."""
    experts = engine.worker.runner.state.experts
    with engine.worker.platform.active():
        experts.takes_turns.fill_(is_even)
        experts.usage.zero_()


def share_read(engine: Engine, running: int) -> float | None:
    """The share of a layer's experts that `running` rows have read together. None if nothing was routed.

    If no batch had that many rows, the share of the largest smaller batch is scaled up as for an even choice.
    """
    shape, usage = engine.info.shape.experts, engine.worker.runner.state.experts.usage[:running].tolist()
    seen = [(rows, *counts) for rows, counts in enumerate(usage, 1) if any(counts)]
    if not seen:
        return None
    rows, batches, reads = seen[-1]
    share: float = reads / batches / shape.count * shape.share_read(float(running)) / shape.share_read(float(rows))
    return min(share, 1.0)
