"""The parts of a request that `/generate` and the OpenAI routes have in common."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from doraserve.errors import InvalidRequestError

T = TypeVar("T")
# A million wrong items must give one error, not a million.
Many = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Many[StrictInt]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    """Further fields, such as `name` and `tool_call_id`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    tool_calls: Many[ToolCall] | None = None


class SamplingFields(Strict):
    """Those left out come from the adapter's generation_config.json, or else the base model's."""

    temperature: float | None = Field(None, description="0 is greedy.")
    top_p: float | None = None
    top_k: int | None = Field(None, description="0 or -1 keeps all tokens.")
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Many[str] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    cache_salt: str | None = Field(None, description="Only equal salts share cached prefixes.")
    stream: bool | None = None

    def settings(self) -> dict[str, Any]:
        """As arguments of the engine's `Request`."""
        values = {name: getattr(self, name) for name in SamplingFields.model_fields}
        return {name: v for name, v in values.items() if v is not None and name != "stream"}


def conversation(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """`messages` as chat templates expect them: plain text, and arguments as objects."""
    result = []
    for message in messages:
        plain = message.model_dump(exclude_none=True)
        if message.content is None and not message.tool_calls:
            raise InvalidRequestError("a message needs content or tool_calls", "messages")
        parts = message.content or ""
        plain["content"] = parts if isinstance(parts, str) else "\n".join(p.text for p in parts)
        plain["role"] = "system" if message.role == "developer" else message.role
        for call in plain.get("tool_calls", ()):
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
        if not message.tool_calls:
            plain.pop("tool_calls", None)
        result.append(plain)
    return result


def _arguments(given: str | dict[str, Any]) -> Any:
    try:
        return json.loads(given or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError("a tool call's arguments are not JSON", "messages") from error
