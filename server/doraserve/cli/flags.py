"""Flags that are also environment variables, and the types of their values."""

import argparse
import math
import os
from collections.abc import Callable
from typing import Any

from doraserve.sizes import parse_size

Parse = Callable[[str], Any]


def variable(flag: str) -> str:
    return "DORASERVE_" + flag.lstrip("-").replace("-", "_").upper()


def add_flag(
    group: Any, flag: str, parse: Parse, metavar: str, text: str, default: Any = None
) -> None:
    """The flag wins over its variable, which argparse parses as it does any string default."""
    given = os.environ.get(variable(flag)) or default
    text += "" if default is None else f" (default: {default})"
    group.add_argument(flag, type=parse, metavar=metavar, default=given, help=text)


def add_list(group: Any, flag: str, parse: Parse, metavar: str, text: str) -> None:
    """A repeatable flag. Its variable is comma-separated, and serves if the flag is not given."""
    values = [value.strip() for value in os.environ.get(variable(flag), "").split(",")]
    default = [parse(value) for value in values if value] or None
    options = {"type": parse, "metavar": metavar, "help": f"{text} (repeatable)"}
    group.add_argument(flag, action=_Append, default=default, **options)


def add_switch(group: Any, flag: str, text: str) -> None:
    default = os.environ.get(variable(flag)) or "false"
    action = group.add_argument(flag, action="store_const", const=True, default=default, help=text)
    action.type = _boolean


class _Append(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        so_far = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [values] if so_far is self.default else [*so_far, values])


def size(text: str) -> int | None:
    try:
        return None if text == "auto" else parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def number(kind: Callable[[str], float], low: float, high: float = math.inf) -> Parse:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} {bounds}")

    return parse


def one_of(*choices: str) -> Parse:
    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def _boolean(text: str) -> bool:
    return bool(one_of("true", "false", "1", "0")(text.lower()) in ("true", "1"))
