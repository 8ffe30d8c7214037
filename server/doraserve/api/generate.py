"""POST /generate."""

from collections.abc import Sequence
from typing import Any, Literal

from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field

from doraserve.api.guards import client_router
from doraserve.api.replies import STREAMS, Format, Reply
from doraserve.api.schemas import Many, Message, SamplingFields, TokenIds, conversation
from doraserve.api.service import service_of
from doraserve.engine import Completion, Request
from doraserve.engine.request import Usage
from doraserve.errors import InvalidRequestError

router = client_router("Generate")
EXAMPLE: Any = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}


class GenerateRequest(SamplingFields):
    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})

    prompt: str | TokenIds | None = Field(None, description="Give this or `messages`.")
    messages: Many[Message] | None = None
    adapter: str | None = Field(None, description="Null is the base model.")
    max_tokens: int | None = Field(None, description="256, or what the context leaves.")
    max_new_tokens: int | None = Field(None, description="Another name for `max_tokens`.")
    logprobs: bool | None = None
    prompt_logprobs: bool | None = None
    json_schema: dict[str, Any] | None = None


class GenerateReply(BaseModel):
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None
    adapter: str | None
    adapter_digest: str | None
    mode: Literal["base", "unmerged", "merged"]
    logprobs: list[float] | None
    prompt_logprobs: list[float | None] | None
    usage: Usage


class GenerateFormat(Format):
    def __init__(self, body: GenerateRequest) -> None:
        self._logprobs, self._owes_prompt = body.logprobs, body.prompt_logprobs

    def whole(self, completions: Sequence[Completion]) -> dict[str, Any]:
        [piece], owed, self._owes_prompt = completions, self._owes_prompt, False
        return {
            "text": piece.text,
            "token_ids": piece.token_ids,
            "finish_reason": piece.finish_reason,
            "adapter": piece.adapter,
            "adapter_digest": piece.adapter_digest,
            "mode": piece.mode,
            "logprobs": piece.logprobs if self._logprobs else None,
            "prompt_logprobs": [None, *(t.logprob for t in piece.scored_prompt)] if owed else None,
            "usage": vars(piece.usage),
        }

    def events(self, index: int, piece: Completion) -> Sequence[Any]:
        return [self.whole([piece])]


@router.post("/generate", response_model=GenerateReply, responses=STREAMS)
async def generate(body: GenerateRequest, http: HttpRequest) -> Reply:
    """Generate with an adapter or the base model. With `stream`, the reply comes in pieces."""
    limits = {body.max_tokens, body.max_new_tokens} - {None}
    if len(limits) > 1:
        raise InvalidRequestError("max_tokens and max_new_tokens differ; give one", "max_tokens")
    if 0 in limits and not body.prompt_logprobs:
        raise InvalidRequestError("max_tokens is 0, which needs prompt_logprobs", "max_tokens")
    request = Request(
        body.prompt,
        messages=None if body.messages is None else conversation(body.messages),
        adapter=body.adapter,
        max_tokens=next(iter(limits), None),
        prompt_logprobs=bool(body.prompt_logprobs),
        json_schema=body.json_schema,
        **body.settings(),
    )
    return Reply(service_of(http).engine, [request], GenerateFormat(body), bool(body.stream))
