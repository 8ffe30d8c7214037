"""`doraserve merge`: write an adapter and its base as one transformers model"""

import argparse
import os
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from doraserve.cli.serve import DTYPES
from doraserve.cli.subject import add_subject, check_subject
from doraserve.errors import DoraserveError
from doraserve.logs import printable
from doraserve.sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_subject(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    text = "float32, bfloat16 or float16 (default: the base model's)"
    parser.add_argument("--dtype", type=DTYPES, default="auto", metavar="TYPE", help=text)


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    _require_free(output)
    checked = check_subject(arguments, to_serve=False)
    for warning in checked.version.summary.warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)

    import torch
    from tqdm import tqdm

    from dora_adapters.export import Export
    from doraserve.catalog.companions import write_companions
    from doraserve.catalog.version import refusing

    dtype = checked.base.dtype if arguments.dtype == "auto" else getattr(torch, arguments.dtype)
    with refusing(arguments.adapter):
        export = Export(checked.adapter, checked.base, dtype)
        with _staged(output) as folder:
            write_companions(checked, folder)
            with tqdm(desc="Merging", total=export.nbytes, unit="B", unit_scale=True) as bar:
                export.write(folder, bar.update)
    size, kind = format_size(export.nbytes), str(dtype).removeprefix("torch.")
    is_untied = checked.base.layout.tied and not export.is_tied
    note = "; the embedding and the head now differ, so they are untied" if is_untied else ""
    print(printable(f"Wrote {output}: {size} of {kind}{note}"))


def _require_free(output: Path) -> None:
    """An empty folder will do, unless it is one that a rename cannot or should not replace."""
    try:
        if os.path.lexists(output) and (
            output.is_symlink()
            or not output.is_dir()
            or output.is_mount()
            or output.samefile(".")
            or any(output.iterdir())
        ):
            raise DoraserveError(f"{output} exists, and is never overwritten; give a new --output")
    except OSError as error:
        raise DoraserveError(f"cannot write {output}: {error.strerror}") from error


@contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """A folder that becomes `output` once it is whole and on the disk, and is removed otherwise."""
    folder = output.parent / f".doraserve-merge-{secrets.token_hex(4)}"
    handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # As it is under nohup.
    }
    try:
        folder.mkdir(parents=True)
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        folder.rename(output)  # Fails if anything but an empty folder has appeared there.
    except OSError as error:
        raise DoraserveError(f"cannot write {output}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        for number, handler in handlers.items():
            signal.signal(number, handler)
