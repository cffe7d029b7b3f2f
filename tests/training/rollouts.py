"""Rollouts in the form that `TrainableModel` scores."""

import torch

TINY = {
    "model_type": "ouro",
    "vocab_size": 7,
    "hidden_size": 4,
    "intermediate_size": 3,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 16,
    "total_ut_steps": 3,
}
RAGGED = [[1, 2, 3], [4]], [[5, 6, 0, 1, 2], [3, 3, 1]], [[3, 1, 3, 2, 3], [2, 1, 2]]


def columns(outputs):
    """Prompt ids, completion ids, exit depths and the engine's log-probabilities, with one entry per sample."""
    rows = [
        (output.prompt_token_ids, sample.token_ids, sample.exit_depths, sample.token_logprobs)
        for output in outputs
        for sample in output.outputs
    ]
    return [list(column) for column in zip(*rows, strict=True)]


def assert_scores(scores, wanted):
    width = max(map(len, wanted))
    assert scores.mask.tolist() == [[at < len(row) for at in range(width)] for row in wanted]
    padded = torch.tensor([row + [0.0] * (width - len(row)) for row in wanted])
    torch.testing.assert_close(scores.logprobs.cpu(), padded, atol=1e-3, rtol=0)
