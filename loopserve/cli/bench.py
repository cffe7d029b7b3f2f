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
from loopserve.cli.flag_groups import with_flags
from loopserve.cli.options import EngineFlags
from loopserve.cli.terminal import Terminal, busy
from loopserve.errors import InputError

if TYPE_CHECKING:
    from loopserve.bench.setup import Row


@with_flags(omit={"tensor_parallel_size", "pipeline_parallel_size", "rank_timeout"}, model=None)
def bench(
    engine: EngineFlags,
    suite: Annotated[
        list[str] | None,
        typer.Option(
            help="throughput (the default), sampling, idle, families, sharing, layouts, routes, host, cycles, "
            "suspend, rebuild, all of those, speculation, readout, constraints, http, start, int8, accuracy, training, "
            "vllm or transformers. Can be repeated.",
            metavar="NAME",
        ),
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help="gpu, or the much smaller cpu. Default: the device's.", metavar="NAME")
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help="Only this workload, such as short or long. Can be repeated.", metavar="NAME"),
    ] = None,
    concurrency: Annotated[
        list[int] | None, typer.Option(help="Only this concurrency. Can be repeated.", metavar="N")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload; the median is shown.", metavar="N")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    output: Annotated[Path | None, typer.Option(help="Also write the JSON to this file.", metavar="FILE")] = None,
    vllm_python: Annotated[
        str | None, typer.Option(help="The Python that has vLLM, for its suite. Default: this one.", metavar="FILE")
    ] = None,
) -> None:
    """Measure speed against the floor that this machine's ceilings set.

    Without --model it runs Ouro's shape with random weights. Exits always replay a seeded trace. Speculation
    is off unless asked for, since the floor is that of plain decoding.
    """
    from loopserve.bench.suites import SLOW_SUITES, measure, prepared, suite_names
    from loopserve.bench.vllm_process import require_vllm

    names, terminal = suite_names(suite or ["throughput"]), Terminal(stderr=as_json)
    if output == STANDARD_STREAM:
        raise InputError("--output takes a file. For standard output, give --json")
    if output is not None:
        check_output(output, None)
    python = vllm_python or sys.executable
    if "vllm" in names:
        require_vllm(python)
    elif vllm_python is not None:
        raise InputError("--vllm-python is only for --suite vllm")
    selection = preset, workload or [], concurrency or []
    with prepared(engine.without_checkpoint_settings(), *selection, repeats, python) as (setup, conditions):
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
    """The spinner is gone whenever a row is handed on, so that the row can be printed."""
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
