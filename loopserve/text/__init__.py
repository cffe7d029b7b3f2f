"""Text in and out: the tokenizer, its chat template, and streaming with stop strings. Nothing here imports torch."""

from loopserve.text.stream import TextStream
from loopserve.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
