"""Checks a request and turns it into a job for the step loop."""

import asyncio
import hashlib
import json
from dataclasses import dataclass

from doraserve.catalog.library import Mode
from doraserve.engine.generation import stop_strings
from doraserve.engine.grammar import Grammars
from doraserve.engine.request import Request
from doraserve.engine.templates import Templates
from doraserve.errors import ContextLengthError, InvalidRequestError
from doraserve.model.defaults import GenerationDefaults
from doraserve.model.job import Job, Sampling
from doraserve.model.tokenizer import Tokenizer, Vocabulary
from doraserve.model.weights import Variant

MAX_STOPS, MAX_STOP_LENGTH, MAX_BIASES = 32, 1024, 1024
# Shorter texts are tokenised on the event loop, which is quicker than handing them to a thread.
INLINE_CHARACTERS = 1024
SLICE_CHARACTERS = 65536


@dataclass(frozen=True)
class Target:
    """What a request runs on."""

    variant: Variant
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    digest: str | None
    mode: Mode


def check(request: Request) -> None:
    """Refuse what is wrong whatever the adapter, before one is loaded for it."""
    if (request.prompt is None) == (request.messages is None):
        raise InvalidRequestError("give exactly one of prompt and messages", "prompt")
    if not (request.prompt or request.messages):
        field = "messages" if request.prompt is None else "prompt"
        raise InvalidRequestError(f"{field} is empty", field)
    if request.prompt is not None and (request.tools or request.chat_template_kwargs):
        raise InvalidRequestError("tools and chat_template_kwargs need messages", "prompt")
    if (request.max_tokens or 0) < 0 or request.min_tokens < 0:
        raise InvalidRequestError("max_tokens and min_tokens cannot be negative", "max_tokens")
    stops = stop_strings(request)
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise InvalidRequestError(
            f"stop takes up to {MAX_STOPS} strings, of 1 to {MAX_STOP_LENGTH} characters", "stop"
        )
    biases = request.logit_bias or {}
    if len(biases) > MAX_BIASES or not all(-100 <= bias <= 100 for bias in biases.values()):
        raise InvalidRequestError(
            f"logit_bias takes up to {MAX_BIASES} values, from -100 to 100", "logit_bias"
        )
    if request.json_schema is not None and (request.ignore_eos or request.min_tokens):
        raise InvalidRequestError(
            "a JSON schema decides where the reply ends; leave out ignore_eos and min_tokens",
            "json_schema",
        )


class Intake:
    def __init__(self, base: Tokenizer, max_length: int) -> None:
        self._max_length = max_length
        self._templates, self._grammars = Templates(base), Grammars()

    async def job(self, request: Request, target: Target) -> Job:
        size, tokenizer = target.variant.vocab_size, target.tokenizer
        sampling = _sampling(request, target)
        tokens = await self._tokens(request, tokenizer)
        max_tokens = self._max_tokens(request, len(tokens))
        for field, ids in (("prompt", tokens), ("logit_bias", sampling.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < size:
                stray = min(ids) if min(ids) < 0 else max(ids)
                raise InvalidRequestError(
                    f"{field} has token id {stray}, and this model's are 0 to {size - 1}", field
                )
        known = (*target.defaults.eos, tokenizer.eos)
        eos = frozenset(token for token in known if token is not None and 0 <= token < size)
        grammar = None
        if request.json_schema is not None:
            grammar = await self._grammars.compile(
                request.json_schema, tokenizer.vocabulary, size, eos
            )
        identity = json.dumps([target.digest, target.mode, request.cache_salt])
        return Job(
            tokens=tokens,
            max_tokens=max(max_tokens, 1),  # For none, one is drawn and left out.
            stop_tokens=frozenset() if request.ignore_eos else eos,
            namespace=hashlib.sha256(identity.encode()).digest(),
            lane=request.adapter or "",
            scores_prompt=request.prompt_logprobs,
            variant=target.variant,
            sampling=sampling,
            constraint=grammar,
        )

    async def close(self) -> None:
        self._grammars.close()
        await self._templates.close()

    async def _tokens(self, request: Request, tokenizer: Tokenizer) -> list[int]:
        if request.prompt is not None and not isinstance(request.prompt, str):
            return list(request.prompt)
        text = request.prompt or await self._templates.render(tokenizer, request)
        # A chat template writes the special tokens itself.
        arguments = tokenizer.vocabulary, text, request.messages is None
        if len(text) <= INLINE_CHARACTERS:
            return self._encode(*arguments)
        return await asyncio.to_thread(self._encode, *arguments)

    def _encode(self, vocabulary: Vocabulary, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError("the prompt holds a lone surrogate", "prompt") from error
        # Tokenising megabytes takes seconds, so a text that is far too long is told by its start.
        if len(text) > max(8 * self._max_length, 2 * SLICE_CHARACTERS):
            count = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                count += len(vocabulary.encode(text[start : start + SLICE_CHARACTERS], False))
                if count > 1.1 * self._max_length + 64:
                    raise ContextLengthError(
                        f"the prompt has about {count * len(text) // (start + SLICE_CHARACTERS)} "
                        f"tokens, and the context holds {self._max_length}; shorten it",
                        "prompt",
                    )
        if tokens := vocabulary.encode(text, add_special_tokens):
            return tokens
        raise InvalidRequestError("the prompt has no tokens", "prompt")

    def _max_tokens(self, request: Request, length: int) -> int:
        room, count = self._max_length - length, request.max_tokens
        if count is None:
            count = max(1, request.min_tokens, min(room, request.default_max_tokens or room))
        if count > room:
            raise ContextLengthError(
                f"the prompt has {length} tokens and max_tokens is {count}, but the context holds "
                f"{self._max_length}; shorten the prompt or lower max_tokens",
                "prompt",
            )
        if request.min_tokens > count:
            raise InvalidRequestError(f"min_tokens is over max_tokens ({count})", "min_tokens")
        return count


def _sampling(request: Request, target: Target) -> Sampling:
    return target.defaults.sampling(
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        min_tokens=request.min_tokens,
        top_logprobs=request.top_logprobs,
        seed=request.seed,
    )
