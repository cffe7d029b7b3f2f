"""`loopserve generate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopserve.checks import Checker
from loopserve.cli.batch import run_batch
from loopserve.cli.job import Job
from loopserve.cli.options import EngineFlags, SamplingFlags, with_flags
from loopserve.cli.prompt_files import PromptEntry, read_prompts
from loopserve.cli.result_file import check_output
from loopserve.cli.stream import stream_answers
from loopserve.cli.terminal import InputError, busy

if TYPE_CHECKING:
    from loopserve.llm import LLM

DEMO_SUMS = ("12+34=", "96+149-30=", "512-87+260-5=", "731+208-654+99-17=")


@with_flags(temperature=0.0)
def generate(
    sampling: SamplingFlags,
    engine: EngineFlags,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="Without any, a few sums.", show_default=False)
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", "-i", metavar="FILE", help="Read prompts from text lines, JSON Lines, CSV or TSV."),
    ] = None,
    output_file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the results as JSON Lines.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's chat message.")] = False,
    replicas: Annotated[
        int | None,
        typer.Option(metavar="N", help="Spread the prompts over N copies of the model. Needs loopserve[ray]."),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="The replicas' Ray cluster: HOST:PORT or auto. Default: a new local one."),
    ] = None,
) -> None:
    """Answer prompts, and show how many loops each token took."""
    if replicas is not None:
        Checker(InputError).integer("--replicas", replicas, 1)
    elif ray_address is not None:
        raise InputError("--ray-address needs --replicas")
    params = sampling.params()
    job = Job(_entries(prompts, input_file), params, chat, replicas or 1)
    if output_file is not None:
        check_output(output_file, input_file)
    with _load(engine, replicas, ray_address) as llm:
        with busy("Checking prompts"):
            job.check(llm.engine)
        sampling.note_unused()
        if output_file is None:
            stream_answers(llm.engine, job)
        else:
            run_batch(llm.engine, job, output_file)


def _load(engine: EngineFlags, replicas: int | None, ray_address: str | None) -> "LLM":
    if replicas is None:
        return engine.load()
    from loopserve.replicas.llm import ReplicatedLLM

    return ReplicatedLLM(replicas=replicas, ray_address=ray_address, **engine.arguments())


def _entries(prompts: list[str] | None, input_file: Path | None) -> list[PromptEntry]:
    if input_file is None:
        return [PromptEntry(f"prompt {number}", text) for number, text in enumerate(prompts or DEMO_SUMS, 1)]
    if prompts:
        raise InputError("give prompts as arguments or with --input, not both")
    return read_prompts(input_file)
