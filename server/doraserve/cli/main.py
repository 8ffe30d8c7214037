"""`doraserve`: reads the command line and runs one command."""

import argparse
import os
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

from doraserve.cli import adapters, inspect, merge, serve
from doraserve.errors import DoraserveError
from doraserve.logs import printable


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="doraserve", description="Serve many DoRA and LoRA adapters from one frozen model."
    )
    top.add_argument("--version", action="version", version=version("doraserve"))
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    modules = {"serve": serve, "inspect": inspect, "merge": merge, "adapters": adapters}
    for name, module in modules.items():
        summary = (module.__doc__ or "").partition(": ")[2].partition("\n")[0]
        module.configure(commands.add_parser(name, help=summary, description=summary))
    return top


def main() -> NoReturn:
    arguments = parser().parse_args()
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`.
        status = 141
    except DoraserveError as error:
        print(f"doraserve: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    # A thread may still be deep in loading or in a stuck step, and would hold up or crash the exit.
    os._exit(status or 0)
