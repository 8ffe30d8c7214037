"""generation_config.json: where generation stops, and how it samples unless a request says."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from doraserve.errors import InvalidRequestError
from doraserve.model.job import Sampling

SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationDefaults:
    do_sample: bool
    settings: Mapping[str, Any]
    eos: frozenset[int]

    @classmethod
    def parse(cls, config: Mapping[str, Any], eos: frozenset[int]) -> "GenerationDefaults":
        """`eos` serves if `config` names none. Raises `ValueError` for a bad setting."""
        settings = {name: config[name] for name in SETTINGS if config.get(name) is not None}
        ids = config.get("eos_token_id")
        ids = [*eos] if ids is None else ids if isinstance(ids, list) else [ids]
        if not all(type(token) is int for token in [*ids, settings.get("top_k", 0)]):
            raise ValueError("eos_token_id and top_k must be integers")
        try:
            Sampling(**settings)
        except (InvalidRequestError, TypeError) as error:
            raise ValueError(f"a sampling setting is not valid: {error}") from error
        return cls(bool(config.get("do_sample")), settings, frozenset(ids))

    def sampling(self, **asked: Any) -> Sampling:
        """Greedy, as in transformers, unless the file says `do_sample` or the request samples."""
        asked = {name: value for name, value in asked.items() if value is not None}
        samples = self.do_sample or asked.keys() & {
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "seed",
        }
        settings = {"temperature": 1.0, "seed": secrets.randbits(64), **self.settings, **asked}
        return Sampling(**(settings if samples else settings | {"temperature": 0.0}))
