"""Parses the command line, and runs a command."""

import argparse
import sys
from collections.abc import Sequence

from fusetrace.cli import cache, demo, doctor, fuzz, run
from fusetrace.errors import FusetraceError

COMMANDS = {"run": run, "demo": demo, "doctor": doctor, "cache": cache, "fuzz": fuzz}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="fusetrace", description="A GPU fusion compiler for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(argv)
    try:
        return int(COMMANDS[options.command].run(options))
    except FusetraceError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
