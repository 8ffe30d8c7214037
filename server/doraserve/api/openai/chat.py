"""POST /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import Request as HttpRequest
from pydantic import ConfigDict

from doraserve.api.guards import client_router
from doraserve.api.openai.common import OpenAIFormat, OpenAIRequest
from doraserve.api.openai.tools import (
    ArgumentsParser,
    CallParser,
    Parser,
    Tool,
    calls_schema,
    is_understood,
)
from doraserve.api.replies import STREAMS, Reply
from doraserve.api.schemas import Many, Message, conversation
from doraserve.api.service import service_of
from doraserve.engine import Completion, Request
from doraserve.engine.generation import Generation
from doraserve.errors import InvalidRequestError
from doraserve.model.tokenizer import Vocabulary

router = client_router("OpenAI")
EXAMPLE: Any = {"messages": [{"role": "user", "content": "Hello!"}], "max_completion_tokens": 16}


class ChatRequest(OpenAIRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})

    messages: Many[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Many[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: Many[Literal["text"]] | None = None

    @property
    def offered(self) -> dict[str, Tool]:
        """The tools that the model may call, by name."""
        offered = [] if self.tool_choice == "none" else self.tools or []
        return {tool.function.name: tool for tool in offered}

    def json_schema(self) -> dict[str, Any] | None:
        choice, offered, schema = self.tool_choice, self.offered, super().json_schema()
        if offered and schema is not None:
            raise InvalidRequestError("response_format cannot be combined with tools", "tools")
        if isinstance(choice, Tool):
            if choice.function.name not in offered:
                raise InvalidRequestError("tool_choice names none of the tools", "tool_choice")
            return offered[choice.function.name].function.arguments_schema()
        if choice == "required":
            if not offered:
                raise InvalidRequestError("tool_choice is required, without tools", "tool_choice")
            return calls_schema(list(offered.values()), self.parallel_tool_calls)
        if any(tool.function.strict for tool in offered.values()):
            raise InvalidRequestError(
                "strict is enforced only with a named or required tool_choice", "tool_choice"
            )
        return schema

    def parser(self) -> Parser:
        if isinstance(self.tool_choice, Tool):
            return ArgumentsParser(self.tool_choice.function.name)
        if self.offered:
            return CallParser(self.offered, self.parallel_tool_calls)
        return Parser()


class ChatFormat(OpenAIFormat):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, base_name: str) -> None:
        super().__init__(body, base_name)
        self._body = body
        self._parsers = defaultdict[int, Parser](body.parser)

    def begin(self, generations: Sequence[Generation]) -> None:
        super().begin(generations)
        template = generations[0].tokenizer.chat_template(with_tools=True) or ""
        if self._body.offered and self._body.tool_choice == "auto" and not is_understood(template):
            raise InvalidRequestError(
                "this model's chat template asks for no tool calls in the Hermes or Llama 3 "
                "format; name a tool in tool_choice, or set it to required",
                "tool_choice",
            )

    def choice(self, index: int, piece: Completion, streaming: bool) -> dict[str, Any] | None:
        is_first, parser = index not in self._parsers, self._parsers[index]
        parsed = parser.push(piece.text, is_last=piece.finish_reason is not None)
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = parsed.content or (None if parser.count else "")
        if parsed.calls:
            for call in () if streaming else parsed.calls:
                del call["index"]
            message["tool_calls"] = parsed.calls
        logprobs = None
        if self._body.logprobs:
            vocabulary = self.generations[index].tokenizer.vocabulary
            content = [
                _logprob(vocabulary, token.id, token.logprob)
                | {"top_logprobs": [_logprob(vocabulary, *other) for other in token.top]}
                for token in piece.tokens
            ]
            logprobs = {"content": content, "refusal": None}
        if not (is_first or parsed.content or parsed.calls or logprobs or piece.finish_reason):
            return None
        has_called = parser.count and piece.finish_reason == "stop"
        return {
            "index": index,
            "delta" if streaming else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if has_called else piece.finish_reason,
        }


def _logprob(vocabulary: Vocabulary, token: int, logprob: float) -> dict[str, Any]:
    spelling = vocabulary.spelling(token)
    return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": [*spelling]}


@router.post("/v1/chat/completions", response_model=dict[str, Any], responses=STREAMS)
async def chat_completions(body: ChatRequest, http: HttpRequest) -> Reply:
    """OpenAI's chat completions."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = Request(
        messages=conversation(body.messages),
        max_tokens=limit,
        default_max_tokens=None,
        top_logprobs=body.top_logprobs,
        json_schema=body.json_schema(),
        tools=[tool.model_dump(exclude_none=True) for tool in body.offered.values()],
        chat_template_kwargs=body.chat_template_kwargs,
    )
    engine = service_of(http).engine
    return Reply(engine, body.requests([request]), ChatFormat(body, engine.name), bool(body.stream))
