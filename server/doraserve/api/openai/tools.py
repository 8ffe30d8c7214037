"""Tool calls: the schemas that enforce a choice, and reading calls out of generated text."""

import json
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from doraserve.api.schemas import Strict

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_TAGGED = re.compile(rf"\s*{OPEN}\s*")
_BARE = re.compile(r"[\s;,\[]*(?=\{)")
_AFTER_CALL = re.compile(rf"\s*({CLOSE})?")
_BETWEEN_CALLS = " \t\r\n;,[]"


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def arguments_schema(self) -> dict[str, Any]:
        return {"type": "object", **(self.parameters or {"additionalProperties": False})}


class Tool(Strict):
    type: Literal["function"]
    function: Function


def calls_schema(tools: Sequence[Tool], parallel: bool) -> dict[str, Any]:
    """A JSON list of one or more calls."""

    def call(number: int, function: Function) -> dict[str, Any]:
        # An id of its own keeps the schema's references pointing into itself.
        arguments = {"$id": f"urn:tool:{number}", **function.arguments_schema()}
        return {
            "type": "object",
            "properties": {"name": {"const": function.name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }

    items = {"anyOf": [call(number, tool.function) for number, tool in enumerate(tools)]}
    return {"type": "array", "items": items, "minItems": 1} | ({} if parallel else {"maxItems": 1})


def is_understood(template: str) -> bool:
    """Whether a chat template asks for calls in the Hermes or the Llama 3 format."""
    return (OPEN in template and "<function=" not in template) or "ipython" in template


@dataclass
class Parsed:
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # As the deltas of a stream.


class Parser:
    """Reads text as content. `push` gives the same in all, however the text is cut."""

    count = 0  # Of calls so far.

    def push(self, text: str, is_last: bool) -> Parsed:
        return Parsed(text)

    def _call(self, name: str, arguments: str) -> dict[str, Any]:
        self.count += 1
        function = {"name": name, "arguments": arguments}
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        return {"index": self.count - 1, "id": call_id, "type": "function", "function": function}


class ArgumentsParser(Parser):
    """Reads text as the arguments of one named function."""

    def __init__(self, name: str) -> None:
        self._name = name

    def push(self, text: str, is_last: bool) -> Parsed:
        if not self.count:
            return Parsed(calls=[self._call(self._name, text)])
        return Parsed(calls=[{"index": 0, "function": {"arguments": text}}] if text else [])


class CallParser(Parser):
    """Finds calls in tags (Hermes, Qwen), or as bare JSON before any content (Llama 3).

    A call is given once it is whole. What turns out to be no call is given as content.
    """

    def __init__(self, names: Collection[str], parallel: bool) -> None:
        self._names, self._parallel = names, parallel
        self._held, self._has_content = "", False

    def push(self, text: str, is_last: bool) -> Parsed:
        parsed = Parsed()
        self._held += text
        while self._held and self._advance(parsed, is_last):
            pass
        return parsed

    def _advance(self, parsed: Parsed, is_last: bool) -> bool:
        """Take a call, or some content, off the held text. False: more text is needed."""
        held = self._held
        opening = _TAGGED.match(held) or (None if self._has_content else _BARE.match(held))
        if opening is None:
            if (
                not self._has_content
                and not held.strip(_BETWEEN_CALLS)
                and (self.count or not is_last)
            ):
                return False
            end = held.find(OPEN)
            if end < 0 and not is_last:
                end = next(
                    i
                    for i in range(max(0, len(held) - len(OPEN)), len(held) + 1)
                    if OPEN.startswith(held[i:])
                )
            return self._give(parsed, len(held) if end < 0 else len(held[:end].rstrip()))
        try:
            value, end = json.JSONDecoder().raw_decode(held, opening.end())
        except (ValueError, RecursionError):
            return is_last and self._give(parsed, max(1, opening.end()))
        after = _AFTER_CALL.match(held, end)
        assert after is not None
        if not (is_last or after[1]) and CLOSE.startswith(held[after.end() :]):
            return False
        fields = value if isinstance(value, dict) else {}
        name, arguments = fields.get("name"), fields.get("arguments", fields.get("parameters"))
        if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict)):
            return self._give(parsed, end)
        if self._parallel or not self.count:
            parsed.calls.append(self._call(name, json.dumps(arguments, ensure_ascii=False)))
        self._held = held[after.end() :]
        return True

    def _give(self, parsed: Parsed, length: int) -> bool:
        parsed.content += self._held[:length]
        self._held, self._has_content = self._held[length:], self._has_content or length > 0
        return length > 0
