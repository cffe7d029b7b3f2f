"""The list of commands, and the one place where errors become messages."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import loopserve
from loopserve.cli.bench import bench
from loopserve.cli.chat import chat
from loopserve.cli.eval import evaluate
from loopserve.cli.flag_groups import TopicCommand
from loopserve.cli.generate import generate
from loopserve.cli.serve import ServeCommand, serve
from loopserve.cli.set_defaults import set_defaults
from loopserve.cli.terminal import complain, showing_notes
from loopserve.cli.verify import verify
from loopserve.errors import LoopserveError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the boxed help cuts long flag names short in 80 columns
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command(cls=TopicCommand)(generate)
app.command(cls=TopicCommand)(chat)
app.command(cls=ServeCommand)(serve)
app.command("eval", cls=TopicCommand)(evaluate)
app.command(cls=TopicCommand)(set_defaults)
app.command(cls=TopicCommand)(bench)
app.command(cls=TopicCommand)(verify)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"loopserve {loopserve.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Run looped language models. To see one at work, try: loopserve generate"""


def _prepare_streams() -> None:
    """Keeps running when the locale cannot encode a model's text, or when a chat's input has an invalid byte."""
    for name in ("stdin", "stdout"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, io.TextIOWrapper(io.BytesIO()))
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="surrogateescape" if stream is sys.stdin else "backslashreplace")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits. Typer turns a `KeyboardInterrupt` into the status 130."""
    _prepare_streams()
    try:
        with showing_notes():
            app(arguments, prog_name="loopserve")
    except (LoopserveError, OSError) as error:
        complain(str(error))
        sys.exit(1)
