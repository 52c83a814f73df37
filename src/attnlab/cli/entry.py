"""Parse the command line."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tyro

from attnlab.cli import display
from attnlab.cli.demo import Demo
from attnlab.cli.experiments import List, Reproduce

COMMANDS: dict[str, Callable[..., Any]] = {"list": List, "reproduce": Reproduce, "demo": Demo}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 if all is well, 1 if a claim fails and 2 for bad input."""
    return display.refusing(lambda: _parse(list(sys.argv[1:] if arguments is None else arguments)).run())


def _parse(arguments: list[str]) -> Any:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.extras.subcommand_cli_from_dict(
                COMMANDS,
                prog="attnlab",
                description="Run results of transformer theory.",
                args=arguments or ["--help"],
                config=(tyro.conf.FlagCreatePairsOff,),
            )
    except SystemExit as stop:
        if not stop.code:
            raise
    # tyro draws its complaint in a coloured box, whose first line is a title.
    lines = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", "", complaint.getvalue()).strip().splitlines()
    raise ValueError(" ".join(lines[1:] or lines))
