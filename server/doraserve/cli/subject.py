"""The arguments that name an adapter and its base, for the commands that need no server."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from doraserve.catalog.offline import Checked


def add_subject(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "adapter", metavar="ADAPTER", help="a folder, org/repo[@revision][/subfolder] or s3://..."
    )
    parser.add_argument(
        "--base", metavar="MODEL", help="a Hugging Face id or a folder (default: the adapter's)"
    )
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit of MODEL")


def check_subject(arguments: argparse.Namespace, to_serve: bool) -> "Checked":
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from doraserve.catalog.offline import check

    return check(arguments.adapter, arguments.base, arguments.revision, to_serve)
