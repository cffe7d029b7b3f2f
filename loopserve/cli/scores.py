"""Log-probabilities as a table for people."""

from collections.abc import Sequence

from rich.cells import cell_len

from loopserve.cli.terminal import Terminal
from loopserve.outputs import Logprob


def show_scores(
    terminal: Terminal,
    title: str,
    token_ids: Sequence[int],
    positions: Sequence[dict[int, Logprob] | None],
    top: int,
) -> None:
    """One row for each token that has a score, with the `top` likeliest tokens at its position."""
    scored = [(token, scores) for token, scores in zip(token_ids, positions, strict=True) if scores is not None]
    rows = [(title, "logprob", "likeliest" if top else "")]
    for token, scores in scored:
        likeliest = sorted(scores.items(), key=lambda item: item[1].rank)[:top]
        others = "  ".join(f"{_label(other, score)} {score.logprob:z.3f}" for other, score in likeliest)
        rows.append((_label(token, scores[token]), f"{scores[token].logprob:z.3f}", others))
    width = max(cell_len(label) for label, _, _ in rows)
    for at, (label, logprob, others) in enumerate(rows):
        padding = " " * (width - cell_len(label))
        terminal.line(f"  {label}{padding} {logprob:>8}  {others}".rstrip(), "" if at else "dim")


def _label(token: int, score: Logprob) -> str:
    return repr(score.decoded_token) if score.decoded_token else str(token)
