"""What callers give the engine, and what they get back."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from doraserve.catalog.library import Mode
from doraserve.model.runner import Token
from doraserve.scheduling.sequence import FinishReason


@dataclass(frozen=True)
class Request:
    """Exactly one of `prompt` and `messages`. Settings left at None come from the model's files."""

    prompt: str | Sequence[int] | None = None
    _: KW_ONLY
    messages: Sequence[Mapping[str, Any]] | None = None
    adapter: str | None = None

    max_tokens: int | None = None
    # What `max_tokens` is if not given and the context allows. None: all that the context leaves.
    default_max_tokens: int | None = 256
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    json_schema: Mapping[str, Any] | None = None

    top_logprobs: int = 0
    prompt_logprobs: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    cache_salt: str | None = None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply, or a piece of one. The last piece has `finish_reason`."""

    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None
    adapter: str | None
    adapter_digest: str | None
    mode: Mode
    usage: Usage  # So far.
    # If asked for: each token of the prompt but the first. They all come in the first piece.
    scored_prompt: list[Token] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def logprobs(self) -> list[float]:
        return [token.logprob for token in self.tokens]
