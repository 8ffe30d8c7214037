"""`doraserve adapters`: list, load and merge the adapters of a running server"""

import argparse
import json
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

from dora_adapters.errors import AdapterError
from dora_adapters.files import needed
from doraserve.cli.flags import add_flag
from doraserve.cli.table import print_table
from doraserve.cli.token import VARIABLE
from doraserve.errors import DoraserveError
from doraserve.logs import printable
from doraserve.names import NAME, is_name
from doraserve.places import token_file
from doraserve.sizes import format_size

# For each action but `list` and `load`: what it does, its method, and its route after the name.
ACTIONS = {
    "unload": ("forget an adapter", "DELETE", ""),
    "merge": ("serve an adapter merged", "POST", "/merge"),
    "unmerge": ("serve it unmerged again", "DELETE", "/merge"),
    "pin": ("keep an adapter on the device", "POST", "/pin"),
    "unpin": ("let it be evicted again", "DELETE", "/pin"),
}
LOOPBACK = ("127.0.0.1", "localhost", "::1")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The token is {VARIABLE}, or else the one that a server on this machine made."
    shared = argparse.ArgumentParser(add_help=False)
    port = os.environ.get("DORASERVE_PORT", "")
    url = f"http://127.0.0.1:{port if port.isdigit() else 8000}"
    add_flag(shared, "--url", str, "URL", "of the server", url)
    shared.add_argument("--json", action="store_true", help="print the server's reply")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    actions.add_parser("list", parents=[shared], help="show all adapters").set_defaults(run=_list)
    load = actions.add_parser("load", parents=[shared], help="load or replace an adapter")
    load.add_argument("name", metavar="NAME")
    load.add_argument("source", metavar="SOURCE", help="a folder, org/repo[@revision] or s3://...")
    load.add_argument("--upload", action="store_true", help="send the folder's files from here")
    load.add_argument("--pinned", action=argparse.BooleanOptionalAction, help="keep on the device")
    load.set_defaults(run=_load)
    for name, (text, method, route) in ACTIONS.items():
        action = actions.add_parser(name, parents=[shared], help=text)
        action.add_argument("name", metavar="NAME")
        action.set_defaults(run=_act, method=method, route=route)


def _list(arguments: argparse.Namespace) -> None:
    reply = _call(arguments, "GET", "")
    _show(arguments, reply, reply["adapters"])


def _act(arguments: argparse.Namespace) -> None:
    if reply := _call(arguments, arguments.method, _named(arguments) + arguments.route):
        _show(arguments, reply, [reply])
    elif not arguments.json:
        print(f"Unloaded {arguments.name}")


def _load(arguments: argparse.Namespace) -> None:
    folder, pinned = Path(arguments.source), arguments.pinned
    if not arguments.upload:
        # A server on this machine has a working folder of its own.
        is_here = _address(arguments.url).hostname in LOOPBACK and folder.is_dir()
        body = {"source": str(folder.absolute()) if is_here else arguments.source, "pinned": pinned}
        reply = _call(arguments, "PUT", _named(arguments), json=body)
        return _show(arguments, reply, [reply])
    with ExitStack() as opened:
        try:
            names = needed([path.name for path in folder.iterdir()])
            files = [("files", (n, opened.enter_context((folder / n).open("rb")))) for n in names]
        except (OSError, AdapterError) as error:
            raise DoraserveError(f"cannot upload {folder}: {error}") from error
        data = {} if pinned is None else {"pinned": pinned}
        reply = _call(arguments, "PUT", _named(arguments) + "/files", files=files, data=data)
    return _show(arguments, reply, [reply])


def _named(arguments: argparse.Namespace) -> str:
    if not is_name(arguments.name):
        raise DoraserveError(f"an adapter's name must match {NAME}")
    return f"/{arguments.name}"


def _address(url: str) -> SplitResult:
    with suppress(ValueError):
        address = urlsplit(url)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    raise DoraserveError(f"{url} is not a URL such as http://127.0.0.1:8000; see --url")


def _call(arguments: argparse.Namespace, method: str, route: str, **body: Any) -> Any:
    import httpx

    url = arguments.url.rstrip("/")
    is_local, token = _address(url).hostname in LOOPBACK, _token(url)
    if not token.isprintable():  # httpx would quote it in its error.
        raise DoraserveError(f"{VARIABLE} holds a control character, which no header can carry")
    try:
        response = httpx.request(
            method,
            f"{url}/admin/adapters{route}",
            headers={b"Authorization": f"Bearer {token}".encode()},
            timeout=httpx.Timeout(None, connect=10),
            trust_env=not is_local,
            **body,
        )
        reply: Any = response.json() if response.content else None
        if response.is_success:
            return reply
        if response.status_code == 401:
            raise DoraserveError(f"{url} refuses the token; set {VARIABLE} to the server's")
        raise DoraserveError(reply["error"]["message"])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise DoraserveError(f"cannot reach {url}: {error}; see --url") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DoraserveError(f"{url} does not answer as doraserve does; see --url") from error


def _token(url: str) -> str:
    if token := os.environ.get(VARIABLE, "").strip():
        return token
    # A local server's token is never sent to another machine.
    if (address := _address(url)).hostname in LOOPBACK:
        with suppress(OSError):
            return token_file(address.port or 80).read_text()
    raise DoraserveError(f"no server on this machine has made a token for {url}; set {VARIABLE}")


def _show(arguments: argparse.Namespace, reply: Any, entries: list[dict[str, Any]]) -> None:
    if arguments.json:
        return print(json.dumps(reply, indent=2))
    header = ("NAME", "KIND", "RANK", "SIZE", "RESIDENCY", "MODE", "IN FLIGHT", "DIGEST")
    rows = [
        (
            *(entry["name"], entry["kind"], entry["rank"]),
            entry["bytes"] and format_size(entry["bytes"]),
            entry["residency"] + (", pinned" if entry["pinned"] else ""),
            *(entry["mode"], entry["in_flight"], entry["digest"] and entry["digest"][7:19]),
        )
        for entry in entries
    ]
    print_table(header, rows)
    for entry in entries:
        for note in filter(None, [entry["error"], *entry["warnings"]]):
            print(printable(f"{entry['name']}: {note}"), file=sys.stderr)
    return None
