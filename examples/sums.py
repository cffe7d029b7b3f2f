"""The demo model's task: work through a sum from the left, as in `96+149-30=` -> `245-30=215`."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from loopserve import LLM, CompletionOutput, SamplingParams
from loopserve.evaluation.sums import MAX_ANSWER_TOKENS, draw_working

THRESHOLDS = (0.2, 0.5, 0.8, 1.0)


class Sum(NamedTuple):
    prompt: str
    answer: str

    def solved_by(self, sample: CompletionOutput) -> bool:
        """Every line of the working must be right, and the sample must end there."""
        return sample.text == self.answer and sample.finish_reason == "stop"


class Grade(NamedTuple):
    accuracy: float
    mean_loops: float


def draw_sum(rng: random.Random, max_numbers: int = 6) -> Sum:
    return Sum(*draw_working(rng, max_numbers))


def draw_sums(count: int, rng: random.Random) -> list[Sum]:
    return [draw_sum(rng) for _ in range(count)]


def grade(llm: LLM, sums: Sequence[Sum], exit_threshold: float | None = None, max_loops: int | None = None) -> Grade:
    """Decode greedily. The loops leave out each sample's first token, whose depth is the prompt's."""
    params = SamplingParams(
        temperature=0, max_tokens=MAX_ANSWER_TOKENS, exit_threshold=exit_threshold, max_loops=max_loops
    )
    samples = [output.outputs[0] for output in llm.generate([each.prompt for each in sums], params)]
    depths = [depth for sample in samples for depth in sample.exit_depths[1:]]
    solved = sum(each.solved_by(sample) for each, sample in zip(sums, samples, strict=True))
    return Grade(solved / len(sums), sum(depths) / len(depths) if depths else float("nan"))


def print_row(setting: str, result: Grade) -> Grade:
    print(f"| {setting:18} | {result.accuracy:6.1%} | {result.mean_loops:10.2f} |", flush=True)
    return result


def print_grades(llm: LLM, sums: Sequence[Sum]) -> dict[float, Grade]:
    """Grade at each exit threshold, and print a Markdown table."""
    print("| Setting            |  Right | Mean loops |\n|--------------------|-------:|-----------:|")
    return {value: print_row(f"exit_threshold={value}", grade(llm, sums, value)) for value in THRESHOLDS}
