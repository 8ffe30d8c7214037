"""What the completion and chat routes share: their fields, and the envelope of their replies."""

import secrets
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from doraserve.api.replies import Format
from doraserve.api.schemas import SamplingFields, Strict
from doraserve.engine import Completion, Request
from doraserve.engine.generation import Generation
from doraserve.errors import InvalidRequestError

MAX_CHOICES = 128
# These change no answer, so they are taken and left unused.
INERT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "request_id"),
}


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class OpenAIRequest(SamplingFields):
    model: str | None = Field(None, description="An adapter or the base. Null is the base.")
    max_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logit_bias: dict[Annotated[int, Field(ge=0)], float] | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_inert(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            key: value for key, value in fields.items() if value is not None and key not in INERT
        }

    def json_schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if form is None or form.type == "text":
            return None
        if form.type == "json_object":
            return {"type": "object"}
        if form.json_schema is None:
            raise InvalidRequestError("response_format lacks its json_schema", "response_format")
        return form.json_schema.schema_

    def requests(self, prompts: Sequence[Request]) -> list[Request]:
        """`n` requests for each of `prompts`, each with a random stream of its own."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequestError(f"n times the prompts is over {MAX_CHOICES}", "n")
        shared: dict[str, Any] = {
            "adapter": self.model,
            "logit_bias": self.logit_bias,
            **self.settings(),
        }
        if self.n == 1:
            return [replace(prompt, **shared) for prompt in prompts]
        seed = secrets.randbits(63) if self.seed is None else self.seed
        seeds = [seed + (choice << 64) for choice in range(self.n)]
        return [replace(replace(prompt, **shared), seed=s) for prompt in prompts for s in seeds]


class OpenAIFormat(Format):
    end_of_stream = b"data: [DONE]\n\n"
    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, body: OpenAIRequest, base_name: str) -> None:
        self.generations: Sequence[Generation] = []
        self._n, self._options = body.n, body.stream_options or StreamOptions()
        self._envelope: dict[str, Any] = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model or base_name,
        }

    def choice(self, index: int, piece: Completion, streaming: bool) -> dict[str, Any] | None:
        """What `piece` adds to choice `index`. None: nothing to send yet."""
        raise NotImplementedError

    def begin(self, generations: Sequence[Generation]) -> None:
        self.generations = generations
        self._envelope["system_fingerprint"] = generations[0].digest

    def whole(self, completions: Sequence[Completion]) -> Any:
        choices = [self.choice(index, piece, False) for index, piece in enumerate(completions)]
        return self._envelope | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def events(self, index: int, piece: Completion) -> Sequence[Any]:
        if (choice := self.choice(index, piece, True)) is None:
            return ()
        usage = self._usage() if self._options.continuous_usage_stats else None
        return [self._envelope | {"object": self.chunk_kind, "choices": [choice], "usage": usage}]

    def last_events(self) -> Sequence[Any]:
        if not self._options.include_usage:
            return ()
        return [self._envelope | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}]

    def _usage(self) -> dict[str, Any]:
        prompts = [generation.usage for generation in self.generations[:: self._n]]
        prompt = sum(usage.prompt_tokens for usage in prompts)
        completion = sum(generation.usage.completion_tokens for generation in self.generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }
