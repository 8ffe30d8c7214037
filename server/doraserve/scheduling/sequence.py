"""A request, as the scheduler sees it."""

from array import array
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(eq=False, kw_only=True)
class Sequence:
    """Everything follows from the tokens that are known, less those that have been computed."""

    tokens: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    # Only sequences with the same namespace share cached pages.
    namespace: bytes = b""
    # Lanes take turns, so that a flood in one does not starve the others.
    lane: str = ""
    scores_prompt: bool = False

    prompt_length: int = field(init=False)
    # These three count the steps that are planned but not yet committed.
    computed: int = 0
    pending: int = 0  # Tokens that such a step will sample.
    scored: int = 0  # Positions whose logits have scored the next token of the prompt.
    cached: int | None = None  # Tokens found in the prefix cache at the first admission.
    pages: "array[int]" = field(default_factory=lambda: array("q"))
    page_keys: list[bytes] = field(default_factory=list)
    is_long: bool = False  # The rotary regime that its pages are computed in.
    arrival: int = 0
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        if not self.scores_prompt:
            self.scored = self.prompt_length - 1

    def forget(self) -> None:
        """Nothing of it is computed any more."""
        self.pages, self.page_keys, self.computed = array("q"), [], 0

    @property
    def known(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def generated(self) -> int:
        """Tokens sampled so far, including those on their way."""
        return self.known - self.prompt_length

    @property
    def is_scoring(self) -> bool:
        return self.scored < self.prompt_length - 1
