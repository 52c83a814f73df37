"""The `attnlab` command: parse, call, print."""

from attnlab.cli.entry import main

__all__ = ["main"]
