"""The `retape` command."""

from retape.cli.command import main

__all__ = ["main"]
