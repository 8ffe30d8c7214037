"""A request, as the model sees it."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn

from doraserve.errors import InvalidRequestError
from doraserve.model.weights import Variant
from doraserve.scheduling.sequence import Sequence

RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "top_logprobs": (0, 20),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose each token. Temperature 0 is greedy; `top_k` 0 or -1 keeps all tokens."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    top_logprobs: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            value = getattr(self, name)
            if not low <= value <= high:
                raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}", name)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def adjusts(self, draw: int) -> bool:
        """Whether any logit is moved before the `draw`th token is chosen."""
        return self.has_penalties or bool(self.logit_bias) or draw < self.min_tokens

    def uniform(self, draw: int) -> float:
        """The number in [0, 1) for the `draw`th token. It depends on nothing but the seed."""
        digest = hashlib.blake2b(f"{self.seed} {draw}".encode(), digest_size=3).digest()
        return int.from_bytes(digest) / 2**24


State = dict[nn.Module, tuple[Tensor, ...]]


class Constraint(Protocol):
    """Limits the tokens that may come next, as a grammar does."""

    def allowed(self, generated: list[int]) -> bytes:
        """A bit for each token, lowest first, which is set if the token may follow `generated`."""


@dataclass(eq=False, kw_only=True)
class Job(Sequence):
    variant: Variant
    sampling: Sampling = field(default_factory=Sampling)
    constraint: Constraint | None = None
    # What the recurrent layers know, by the number of tokens that they have read.
    states: dict[int, State] = field(default_factory=dict)

    def state_after(self, start: int, stop: int) -> State:
        """Where a chunk leaves its state. The one that it starts from is kept, for a retry."""
        self.states = {at: state for at, state in self.states.items() if at in (start, stop)}
        return self.states.setdefault(stop, {})

    def forget(self) -> None:
        super().forget()
        self.states = {}

    @property
    def needs_history(self) -> bool:
        """Whether its next token can only be sampled once the host knows the last one."""
        return self.sampling.has_penalties or self.constraint is not None
