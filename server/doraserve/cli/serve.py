"""`doraserve serve`: serve a base model and its adapters over HTTP"""

import argparse
import logging
import os
import secrets
import socket
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from doraserve import logs
from doraserve.cli.flags import add_flag, add_list, add_switch, number, one_of, size
from doraserve.cli.token import VARIABLE, save_token
from doraserve.errors import StartupError
from doraserve.options import Options

log = logging.getLogger(__name__)

PORT = 8000
DTYPES = one_of("auto", "float32", "bfloat16", "float16")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = (
        "Each flag is also a variable: --adapter-dir is DORASERVE_ADAPTER_DIR. Secrets are only "
        f"variables: {VARIABLE} and DORASERVE_API_KEY."
    )
    model = os.environ.get("DORASERVE_MODEL")
    optional: dict[str, Any] = {"nargs": "?", "default": model} if model else {}
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder", **optional)

    g = parser.add_argument_group("model")
    add_flag(g, "--revision", str, "REV", "a branch, tag or commit of MODEL")
    add_flag(g, "--served-model-name", str, "NAME", "the base's name in the API (default: MODEL)")
    add_flag(g, "--device", str, "DEVICE", "cpu, cuda or cuda:N", "auto")
    add_flag(g, "--dtype", DTYPES, "TYPE", "float32, bfloat16 or float16", "auto")
    add_flag(g, "--quantization", one_of("nf4", "int8"), "KIND", "quantise the base: nf4 or int8")
    add_switch(g, "--trust-remote-code", "run the Python code that comes with MODEL")
    kernels = one_of("auto", "numba", "triton", "torch")
    add_flag(g, "--kernels", kernels, "KIND", "numba, triton or torch, with no fallback", "auto")
    add_flag(g, "--max-model-len", number(int, 4), "TOKENS", "the context (default: the model's)")

    g = parser.add_argument_group("adapters")
    add_flag(
        g, "--adapter-dir", Path, "DIR", "one folder for each adapter; followed, never written"
    )
    add_flag(
        g, "--store-dir", Path, "DIR", "where admin loads are kept (default: your data folder)"
    )
    add_switch(g, "--accept-other-base", "take over a store that was filled on other weights")
    add_list(g, "--source-root", Path, "DIR", "local sources must be inside one (default: .)")
    add_list(g, "--merge", str, "NAME", "serve this adapter merged from the start")

    g = parser.add_argument_group("memory; a SIZE is such as 4GiB, and chosen for you by default")
    add_flag(g, "--memory-fraction", number(float, 0.01, 1), "SHARE", "of the device, for all")
    add_flag(g, "--kv-cache-memory", size, "SIZE", "for KV pages")
    add_flag(g, "--adapter-memory", size, "SIZE", "for adapters on the device")
    add_flag(g, "--host-adapter-memory", size, "SIZE", "for adapters in the host's memory")
    add_flag(g, "--disk-adapter-space", size, "SIZE", "for adapters cached on disk")
    add_flag(g, "--merge-memory", size, "SIZE", "for merged copies")

    g = parser.add_argument_group("load")
    add_flag(g, "--max-batch-tokens", number(int, 2), "N", "in one step (default: by device)")
    add_flag(g, "--max-running", number(int, 1), "N", "requests in one step (default: by device)")
    add_flag(g, "--max-queue", number(int, 0), "N", "requests that may wait", Options.max_queue)
    add_flag(g, "--max-body-size", size, "SIZE", "of a JSON request", "8MiB")
    stuck = "a step that takes longer fails /health"
    add_flag(g, "--step-timeout", number(float, 0.1), "SECONDS", stuck, Options.step_timeout)

    g = parser.add_argument_group("server")
    add_flag(g, "--host", str, "HOST", "to listen on", "127.0.0.1")
    add_flag(g, "--port", _port, "PORT", "to listen on", PORT)
    add_flag(g, "--drain-timeout", number(float, 0), "SECONDS", "to finish after SIGTERM", 60)
    add_flag(g, "--log-format", one_of("auto", "json", "text"), "FORM", "json or text", "auto")
    levels = one_of("debug", "info", "warning", "error")
    add_flag(g, "--log-level", levels, "LEVEL", "debug, info, warning or error", "info")


def run(arguments: argparse.Namespace) -> None:
    logs.configure(arguments.log_format, arguments.log_level)
    given = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if value is not None})
    listener = _listen(arguments.host, arguments.port)
    token = _secret(VARIABLE) or _new_token(listener.getsockname()[1])
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # By default OpenMP spins for milliseconds, even if the thread that it waits for needs its core.
    os.environ.setdefault("GOMP_SPINCOUNT", "6000")

    import uvloop
    from transformers.utils import logging as transformers_logging

    from doraserve.api.server import serve
    from doraserve.api.service import Service

    transformers_logging.disable_default_handler()
    transformers_logging.enable_propagation()
    limit = arguments.max_body_size or Service.max_body_size
    service = Service(token, _secret("DORASERVE_API_KEY"), limit)
    uvloop.run(serve(options, service, listener, arguments.drain_timeout))


def _port(text: str) -> int:
    # Kubernetes sets DORASERVE_PORT=tcp://... in every pod beside a Service named doraserve.
    return PORT if text.startswith("tcp://") else int(number(int, 0, 65535)(text))


def _secret(name: str) -> str | None:
    """A Secret made from a file often ends in a newline, which no header can carry."""
    return os.environ.get(name, "").strip() or None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error}") from error


def _new_token(port: int) -> str:
    token = secrets.token_urlsafe(32)
    try:
        log.info("The admin token is in %s", save_token(token, port))
    except OSError as error:
        log.warning(
            "Cannot keep the admin token (%s); set %s to use the admin API", error, VARIABLE
        )
    if sys.stderr.isatty():
        print(f"Admin token: {token}", file=sys.stderr)
    return token
