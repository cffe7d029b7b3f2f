"""The `loopserve` command. Nothing here imports torch until a model is loaded."""

from loopserve.cli.app import main

__all__ = ["main"]
