"""Stepping an engine, and comparing what it gave."""

import pytest


def finish(engine):
    """Step until nothing is left. Returns the last outputs by request id."""
    results = {}
    while engine.has_unfinished_requests():
        results |= {output.request_id: output for output in engine.step() if output.finished}
    return results


def assert_same(output, reference, device="cpu"):
    """Bit for bit on a GPU, and up to float32 rounding on a CPU."""
    for sample, wanted in zip(output.outputs, reference.outputs, strict=True):
        assert sample.token_ids == wanted.token_ids
        assert sample.exit_depths == wanted.exit_depths
        assert (sample.text, sample.finish_reason) == (wanted.text, wanted.finish_reason)
        tolerance = 0 if device == "cuda" else 1e-4
        assert sample.token_logprobs == pytest.approx(wanted.token_logprobs, rel=0, abs=tolerance)
