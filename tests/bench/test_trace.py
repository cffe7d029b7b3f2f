"""The `trace` suite: reading a trace, and replaying it."""

import json

import pytest

from loopserve.bench.floor import Ceilings
from loopserve.bench.trace import read_trace
from loopserve.cli import main
from loopserve.errors import InputError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = "2023-11-16 18:15:46.6805900,7,3\n2023-11-16 18:15:48.6805900,5,1\n2023-11-16 18:15:47.1805900,2,4\n"


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    return tmp_path / "trace.csv"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + ROWS, "utf-8"),
        (("My trace\n\n" + HEADER.lower() + "\n" + ROWS).replace(",", ";").replace("\n", "\r\n"), "utf-8-sig"),
        ("GeneratedTokens\tnote\tTIMESTAMP\tContextTokens\n3.0\ta\t10\t7.0\n1\t\t12\t5\n4\t\t10.5\t2\n", "utf-16"),
    ],
)
def test_a_trace_is_read_in_the_order_of_its_times(tmp_path, text, encoding):
    trace = read_trace(written(tmp_path, text, encoding), 3, speed=2)
    assert (trace.arrivals, trace.lengths) == ((0, 0.25, 1), ((7, 3), (2, 4), (5, 1)))
    assert read_trace(tmp_path / "trace.csv", 2, float("inf")).arrivals == (0, 0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "one column each named"),
        ("ContextTokens,GeneratedTokens\n1,2\n", "one column each named TIMESTAMP"),
        (HEADER, "no rows"),
        (HEADER + "0,5,0\n", "line 2: GeneratedTokens must be a whole number"),
        (HEADER + "0,1.234,5\n", "line 2: ContextTokens"),
        (HEADER + "01/02/2024 10:00,1,5\n", "line 2: TIMESTAMP"),
        (HEADER + "inf,1,5\n", "line 2: TIMESTAMP"),
    ],
)
def test_a_bad_trace_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_trace(written(tmp_path, text), 10, 1)


def test_both_routes_wait_for_the_last_arrival(tmp_path, monkeypatch):
    monkeypatch.setattr("loopserve.bench.suites.measure_ceilings", lambda *_: Ceilings(1e10, 1e11))
    flags = "--model=demo", "--device=cpu", "--repeats=1", "--trace-speed=4", f"--output={tmp_path / 'out.json'}"
    with pytest.raises(SystemExit, match="0"):
        main(["bench", f"--trace={written(tmp_path, HEADER + ROWS)}", *flags])
    rows = json.loads((tmp_path / "out.json").read_text())["trace"]
    assert [row["route"] for row in rows] == ["offline", "http"]
    for row in rows:
        assert row["requests_per_s"] < 3 / 0.5 and row["tokens_per_s"] == pytest.approx(row["requests_per_s"] * 8 / 3)
        assert 0 < row["p50_first_token_ms"] <= row["p50_request_ms"] <= row["p99_request_ms"]
