"""`loopserve bench`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from loopserve.batch.messages import note, visible
from loopserve.batch.result_file import check_output, set_aside
from loopserve.batch.text_files import STANDARD_STREAM
from loopserve.cli.flag_groups import REPEATS, option, with_flags
from loopserve.cli.options import EngineFlags
from loopserve.cli.terminal import Terminal, busy
from loopserve.errors import InputError

if TYPE_CHECKING:
    from loopserve.bench.setup import Row

_SUITES = (
    "throughput (the default), sampling, idle, families, sharing, layouts, routes, host, cycles, suspend, rebuild, all "
    "of those, speculation, jobs, trace, readout, constraints, http, start, int8, card, accuracy, training, "
    "vllm or transformers."
)


@with_flags(omit={"tensor_parallel_size", "pipeline_parallel_size", "rank_timeout"}, model=None)
def bench(
    engine: EngineFlags,
    suite: Annotated[list[str] | None, option("Suites", "NAME", _SUITES + REPEATS)] = None,
    preset: Annotated[
        str | None, option("Suites", "NAME", "gpu, gpu-8b, or the much smaller cpu. Default: the device's.")
    ] = None,
    workload: Annotated[
        list[str] | None, option("Suites", "NAME", "Only this workload, such as short or long." + REPEATS)
    ] = None,
    concurrency: Annotated[list[int] | None, option("Suites", "N", "Only this concurrency." + REPEATS)] = None,
    repeats: Annotated[
        int, option("Suites", "N", "Runs of each workload; the median is shown. Default: 3.", min=1)
    ] = 3,
    vllm_python: Annotated[
        str | None,
        option("Suites", "FILE", "The Python that has vLLM. The vllm suite defaults to this one."),
    ] = None,
    trace: Annotated[
        Path | None, option("Trace", "FILE", "Replay this CSV file of TIMESTAMP, ContextTokens and GeneratedTokens.")
    ] = None,
    trace_requests: Annotated[int, option("Trace", "N", "How many of its rows. Default: 200.", min=1)] = 200,
    trace_speed: Annotated[
        float, option("Trace", "X", "Times as fast as it was recorded; inf is all at once. Default: 1.")
    ] = 1,
    as_json: Annotated[bool, option("Output", None, "Print JSON instead of tables.", "--json")] = False,
    output: Annotated[Path | None, option("Output", "FILE", "Also write the JSON to this file.")] = None,
) -> None:
    """Measure speed, against the shortest time that this machine's bandwidth and arithmetic allow.

    Without --model it runs Ouro's shape with random weights. Exits always replay a seeded trace. Speculation
    is off unless asked for, since that time is for plain decoding.
    """
    from loopserve.bench.suites import SLOW_SUITES, measure, prepared, suite_names
    from loopserve.bench.trace import read_trace
    from loopserve.bench.vllm_process import require_vllm

    names, terminal = suite_names(suite or ["throughput" if trace is None else "trace"]), Terminal(stderr=as_json)
    if output == STANDARD_STREAM:
        raise InputError("--output takes a file. For standard output, give --json")
    if output is not None:
        check_output(output, None)
    if "vllm" in names or (vllm_python is not None and {"speculation", "jobs", "trace"}.intersection(names)):
        require_vllm(vllm_python or sys.executable)
    elif vllm_python is not None:
        raise InputError("--vllm-python is only for --suite vllm, speculation, jobs or trace")
    if ("trace" in names) != (trace is not None):
        raise InputError("--suite trace and --trace FILE need each other")
    replayed = None if trace is None else read_trace(trace, trace_requests, trace_speed)
    selection = preset, workload or [], concurrency or []
    with prepared(engine.without_checkpoint_settings(), *selection, repeats, vllm_python) as (setup, conditions):
        setup.trace = replayed
        terminal.line(_as_line(conditions))
        results: dict[str, object] = {"conditions": conditions}
        if output is not None:
            set_aside(output)

        def save() -> None:
            if output is not None:
                output.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")

        for name in names:
            rows: list[Row] = []
            results[name] = rows
            save()
            for row in _with_spinner(f"Measuring {name}", measure(name, setup)):
                rows.append(row)
                save()  # row by row, so that a run that is cut short keeps what it has
                if name in SLOW_SUITES:
                    note(_as_line(row))
            if rows and not as_json:
                _show(terminal, name, rows)
    if as_json:
        typer.echo(json.dumps(results, indent=2))


def _with_spinner(message: str, rows: "Iterator[Row]") -> "Iterator[Row]":
    """Stops the spinner before it yields each row, so that the row can be printed."""
    while True:
        with busy(message):
            row = next(rows, None)
        if row is None:
            return
        yield row


def _as_line(row: "Row") -> str:
    return ", ".join(f"{_heading(name)} {_cell(name, value)}" for name, value in row.items() if value is not None)


def _heading(name: str) -> str:
    return name.replace("_per_", "/").replace("_bytes", " MiB").replace("_", " ").replace("gb/", "GB/")


def _cell(name: str, value: object) -> str:
    if not isinstance(value, int | float):
        return "-" if value is None else visible(str(value))
    if name.startswith("share"):
        return f"{value:.1%}"
    if name.endswith("_bytes"):
        return f"{value / 2**20:,.0f}"
    return (
        f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3f}" if value < 10 else f"{value:.1f}"
    )


def _show(terminal: Terminal, title: str, rows: "list[Row]") -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, value in rows[0].items():
        table.add_column(_heading(name).replace(" ", "\n"), justify="left" if isinstance(value, str) else "right")
    for row in rows:
        table.add_row(*(_cell(name, value) for name, value in row.items()))
    terminal.line()
    # A narrower table would cut figures short.
    terminal.console.width = max(terminal.console.width, 110, 10 * len(table.columns))
    terminal.console.print(table)
