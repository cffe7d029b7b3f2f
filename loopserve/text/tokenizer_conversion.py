"""A SentencePiece `tokenizer.model`, converted by transformers."""

import logging
from importlib import import_module
from pathlib import Path

import tokenizers

from loopserve.errors import CheckpointError
from loopserve.system.extras import missing_extra
from loopserve.system.jsonfile import read_bytes

_LIBRARIES = "sentencepiece", "google.protobuf", "transformers"
_FIRST_RIGHT_CONVERSION = "5.24"  # earlier ones lose the space that SentencePiece puts before a text

_log = logging.getLogger(__name__)


def convert_sentencepiece(folder: Path, class_name: str) -> tuple[tokenizers.Tokenizer, dict[str, str]] | None:
    """The tokenizer and the text of its named tokens. None without the libraries, so that token ids still serve."""
    path = folder / "tokenizer.model"
    try:
        sentencepiece, _, transformers = map(import_module, _LIBRARIES)
    except ImportError as error:
        _log.warning(missing_extra(f"{path} is not read ({error}), so prompts must be token ids", "sentencepiece"))
        return None
    data = read_bytes(path)
    # One of two fixed classes, so no code that the checkpoint names can run.
    kind = transformers.LlamaTokenizer if class_name == "LlamaTokenizer" else transformers.PreTrainedTokenizerFast
    from packaging.version import Version  # transformers needs it too

    if class_name != "LlamaTokenizer" and Version(transformers.__version__) < Version(_FIRST_RIGHT_CONVERSION):
        cause = f"transformers {transformers.__version__} converts {path} to a tokenizer that gives wrong ids"
        raise CheckpointError(missing_extra(f"{cause}. It needs {_FIRST_RIGHT_CONVERSION} or later", "sentencepiece"))
    try:
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(data)
    except RuntimeError as error:  # transformers would go on to try other formats, and report their errors
        raise CheckpointError(f"{path} is not a SentencePiece model: {error}") from error
    try:
        converted = kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} and the tokenizer's other files cannot be converted: {error!r}") from error
    named = {name: text for name, text in converted.special_tokens_map.items() if isinstance(text, str)}
    return converted.backend_tokenizer, named
