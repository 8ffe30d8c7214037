"""POST /v1/completions."""

import codecs
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from fastapi import Request as HttpRequest
from pydantic import ConfigDict, Field

from doraserve.api.guards import client_router
from doraserve.api.openai.common import MAX_CHOICES, OpenAIFormat, OpenAIRequest
from doraserve.api.replies import STREAMS, Reply
from doraserve.api.schemas import Many, TokenIds
from doraserve.api.service import service_of
from doraserve.engine import Completion, Request
from doraserve.errors import InvalidRequestError
from doraserve.model.runner import Token

router = client_router("OpenAI")
EXAMPLE: Any = {"prompt": "The capital of France is", "max_tokens": 8}
DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})

    prompt: str | TokenIds | Many[str] | Many[TokenIds] = Field(union_mode="left_to_right")
    echo: bool = False
    logprobs: int | None = Field(None, description="How many of the likeliest tokens to list.")
    best_of: int | None = Field(None, description="Only `n` itself.")
    suffix: str = Field("", max_length=0, description="Not implemented.")

    def prompts(self) -> Sequence[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt


class CompletionFormat(OpenAIFormat):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, base_name: str) -> None:
        super().__init__(body, base_name)
        self._body = body
        self._begun: set[int] = set()
        self._offsets = Counter[int]()
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def choice(self, index: int, piece: Completion, streaming: bool) -> dict[str, Any]:
        generation, text = self.generations[index], piece.text
        tokens: list[Token | int] = [*piece.tokens]
        if self._body.echo and index not in self._begun:
            prompt = self._body.prompts()[index // self._body.n]
            vocabulary = generation.tokenizer.vocabulary
            text = (prompt if isinstance(prompt, str) else vocabulary.decode(prompt)) + text
            tokens = [generation.prompt[0], *piece.scored_prompt, *tokens]
        self._begun.add(index)
        logprobs = None if self._body.logprobs is None else self._logprobs(index, tokens)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, index: int, tokens: Sequence[Token | int]) -> dict[str, Any]:
        """A bare id is the prompt's first token, which has no probability."""
        vocabulary = self.generations[index].tokenizer.vocabulary
        ids = [token if isinstance(token, int) else token.id for token in tokens]
        offsets = []
        for token_id in ids:
            offsets.append(self._offsets[index])
            if token_id not in vocabulary.special:
                self._offsets[index] += len(
                    self._decoders[index].decode(vocabulary.spelling(token_id))
                )

        def spelt(token_id: int) -> str:
            try:
                return vocabulary.spelling(token_id).decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(
                    f"\\x{byte:02x}" for byte in vocabulary.spelling(token_id)
                )

        def top(token: Token) -> dict[str, float]:
            return {spelt(other): logprob for other, logprob in (*token.top, token[:2])}

        return {
            "tokens": [spelt(token_id) for token_id in ids],
            "token_logprobs": [None if isinstance(t, int) else t.logprob for t in tokens],
            "top_logprobs": [None if isinstance(t, int) else top(t) for t in tokens],
            "text_offset": offsets,
        }


@router.post("/v1/completions", response_model=dict[str, Any], responses=STREAMS)
async def completions(body: CompletionRequest, http: HttpRequest) -> Reply:
    """OpenAI's text completions."""
    if body.best_of not in (None, body.n):
        raise InvalidRequestError("best_of is not implemented; use n", "best_of")
    prompts = [
        Request(
            prompt,
            max_tokens=body.max_tokens,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            top_logprobs=body.logprobs or 0,
            prompt_logprobs=body.echo and body.logprobs is not None,
            json_schema=body.json_schema(),
        )
        for prompt in body.prompts()[: MAX_CHOICES + 1]
    ]
    engine = service_of(http).engine
    return Reply(
        engine, body.requests(prompts), CompletionFormat(body, engine.name), bool(body.stream)
    )
