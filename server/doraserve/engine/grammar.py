"""Structured output: JSON schemas as constraints on sampling, through llguidance."""

import asyncio
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from doraserve.errors import InvalidRequestError
from doraserve.model.tokenizer import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Unbounded whitespace lets a model pad for ever.
STYLE: Any = {"whitespace_pattern": r"[ ]|\n[ \t]{0,20}"}


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher, self._consumed = matcher, 0
        self._allowed = self._mask()

    def allowed(self, generated: list[int]) -> bytes:
        if len(generated) > self._consumed:
            self._matcher.consume_tokens(generated[self._consumed :])
            self._consumed, self._allowed = len(generated), self._mask()
        return self._allowed

    def _mask(self) -> bytes:
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            raise InvalidRequestError(
                f"the JSON schema cannot be enforced: {reason}", "json_schema"
            )
        return allowed


class Grammars:
    """Compiles in threads of its own, so that a hard schema stalls no other kind of request."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "doraserve-grammar")
        self._tokenizer = lru_cache(maxsize=8)(_tokenizer)

    async def compile(
        self,
        schema: Mapping[str, Any],
        vocabulary: Vocabulary,
        vocab_size: int,
        eos: frozenset[int],
    ) -> Grammar:
        # Imported here, so that the engine runs without it on a host that needs no grammars.
        from llguidance import LLMatcher

        def build() -> Grammar:
            try:
                grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=STYLE)
                tokenizer = self._tokenizer(vocabulary, vocab_size, eos)
            except (ValueError, RecursionError) as error:
                raise InvalidRequestError(
                    f"the JSON schema cannot be enforced: {str(error)[:300]}", "json_schema"
                ) from error
            return Grammar(LLMatcher(tokenizer, grammar, log_level=0))

        return await asyncio.wrap_future(self._threads.submit(build))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _tokenizer(vocabulary: Vocabulary, vocab_size: int, eos: frozenset[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    if not eos:
        raise ValueError("the model has no end-of-sequence token")
    size = max(vocab_size, vocabulary.backend.get_vocab_size())
    return LLTokenizer(vocabulary.backend.to_str(), size, sorted(eos), LLTokenizer.json_slices())
