"""Finding a checkpoint, and reading its config and tensors. No code or pickle from a checkpoint is ever run."""

from loopserve.checkpoint.config import eos_token_ids, read_config
from loopserve.checkpoint.location import base_folder, locate, tokenizer_folder
from loopserve.checkpoint.tensors import TensorFiles

__all__ = ["TensorFiles", "base_folder", "eos_token_ids", "locate", "read_config", "tokenizer_folder"]
