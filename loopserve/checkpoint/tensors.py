"""Reads the tensors of a checkpoint, from one safetensors file or from shards, with progress on stderr."""

import sys
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from safetensors import SafetensorError, safe_open

from loopserve.checkpoint.layout import INDEX, file_names, weight_files
from loopserve.checkpoint.quantization import Packing
from loopserve.errors import CheckpointError
from loopserve.system.jsonfile import refuse_lfs_pointer, regular_file

if TYPE_CHECKING:
    import torch

    from loopserve.checkpoint.packed_weight import PackedWeight

FLOATS = "F64", "F32", "F16", "BF16"
WORTH_SHOWING = 100_000_000  # bytes; anything smaller is read before a bar could be seen


class PackedSource(NamedTuple):
    packing: Packing
    read: Callable[[], "PackedWeight"]


class TensorFiles:
    """Checks every header when it is made, so that a bad shard is found before any tensor is read."""

    packed: Mapping[str, PackedSource] = {}
    """The weights that can be read without widening them. A wrapper passes on those that it leaves unchanged."""

    def __init__(self, folder: Path, names: Collection[str] | None = None) -> None:
        """`names` are the files to choose the weights from, if not all in the folder."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        """The dtypes have safetensors' names, such as "BF16"."""
        self._contents: dict[Path, list[str]] = {}
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._bytes = 0
        for name, listed in weight_files(folder, names or file_names(folder), str(folder)).items():
            self._add(folder / name, listed)

    def read(self, progress: bool = False, only: Container[str] | None = None) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Each tensor once, or `only` these, on the CPU. A file that has changed meanwhile is refused."""
        with loading_progress(self._bytes, progress) as advance:
            for path, names in self._contents.items():
                if not (wanted := [name for name in names if only is None or name in only]):
                    continue
                self._require_unchanged(path)
                with _open(path, "pt") as file:
                    for name in wanted:
                        try:
                            tensor = file.get_tensor(name)
                        finally:
                            self._require_unchanged(path)
                        yield name, tensor
                        advance(tensor.nbytes)

    def _require_unchanged(self, path: Path) -> None:
        if _stamp(path) != self._stamps[path]:
            raise CheckpointError(f"{path} changed while it was being loaded")

    def _add(self, path: Path, listed: list[str] | None) -> None:
        self._stamps[path] = _stamp(path)
        with _open(path, "numpy") as file:
            names = file.keys()
            if listed is not None:
                if absent := set(listed).difference(names):
                    raise CheckpointError(f"{path} lacks the tensor {min(absent)}, which {INDEX} puts there")
                names = listed
            for name in names:
                entry = file.get_slice(name)
                self.shapes[name], self.dtypes[name] = tuple(entry.get_shape()), entry.get_dtype()
            self._contents[path] = names
            self._bytes += path.stat().st_size


def _stamp(path: Path) -> tuple[int, ...]:
    """What changes when the file is rewritten. Empty if the file is gone."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _open(path: Path, framework: str) -> Iterator[Any]:
    """safetensors checks that the header is sound, and that its tensors cover the rest of the file exactly."""
    try:
        regular_file(path)
        # safetensors reports every failure to open as a missing file.
        with path.open("rb") as raw:
            refuse_lfs_pointer(path, raw.read(64))
        # A mapped file that another process truncates, as `cp` does, would kill this one with SIGBUS.
        with safe_open(path, framework=framework, backend="pread") as file:
            yield file
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from error
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or corrupt ({error}). Download or copy it again.") from error


@contextmanager
def loading_progress(total_bytes: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes read. A terminal gets a bar, and a log gets one line."""
    if not wanted or total_bytes < WORTH_SHOWING:
        yield lambda _: None
    elif not (console := Console(stderr=True)).is_interactive:
        print(f"Loading weights ({decimal(total_bytes)})", file=sys.stderr, flush=True)
        yield lambda _: None
    else:
        columns = ("Loading weights", BarColumn(), DownloadColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task("", total=total_bytes)
            yield lambda count: bar.advance(task, count)
