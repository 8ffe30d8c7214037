"""adapter_config.json: the options that change the result, and those that must be refused."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from dora_adapters.errors import AdapterError, TooLargeError
from dora_adapters.files import CONFIG

MAX_RANK = 1024
MAX_PATTERN_LENGTH = 1000
PATTERN_SECONDS = 3.0

# These choose which tensors are saved, which the tensors themselves say, or act in training only.
INERT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "fan_in_fan_out", "lora_dropout", "inference_mode", "eva_config"),
    *("auto_mapping", "peft_version", "revision", "qalora_group_size", "megatron_core"),
    *("runtime_config", "dora_simple", "Wdecompose_target_modules", "merge_weights"),
}
PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
CONVERSION = (
    "was trained against a rewritten base model; convert it to a plain adapter with PEFT's "
    "save_pretrained(path_initial_model_for_weight_conversion=...)"
)


@dataclass(frozen=True)
class AdapterConfig:
    use_dora: bool
    # In the DoRA authors' format, a module may have a magnitude and nothing else.
    authors_format: bool
    rank: int
    alpha: float
    use_rslora: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    modules_to_save: list[str]
    trainable_token_indices: list[int] | dict[str, list[int]] | None
    ensure_weight_tying: bool
    base_model: str | None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "AdapterConfig":
        left = dict(options)

        def take(key: str, default: Any, valid: Callable[[Any], bool], expected: str) -> Any:
            value = left.pop(key, None)
            if value is not None and not valid(value):
                raise AdapterError(f"{CONFIG}: {key} must be {expected}")
            return default if value is None else value

        def flag(key: str) -> bool:
            return bool(take(key, False, lambda value: isinstance(value, bool), "true or false"))

        if "lora_parameters" in left:
            raise AdapterError("this is an MLX adapter; convert it to PEFT's format")
        peft_type = take("peft_type", "LORA", _is_text, "a string")
        if peft_type not in ("LORA", "DORA"):
            raise AdapterError(f"peft_type is {peft_type[:40]}; only LoRA and DoRA are served")
        task_type = take("task_type", "CAUSAL_LM", _is_text, "a string")
        if task_type != "CAUSAL_LM":
            raise AdapterError(f"task_type is {task_type[:40]}; only CAUSAL_LM is served")
        init = take("init_lora_weights", True, lambda v: isinstance(v, bool | str), "a string")
        if isinstance(init, str) and init.lower() not in PLAIN_INITS:
            raise AdapterError(f"an adapter with init_lora_weights={init[:40]} {CONVERSION}")
        if left.pop("kasa_config", None) is not None:
            raise AdapterError(f"an adapter with kasa_config {CONVERSION}")

        config = cls(
            use_dora=flag("use_dora") or peft_type == "DORA",
            authors_format=peft_type == "DORA",
            rank=take("r", 8, _is_rank, "a positive integer"),
            alpha=take("lora_alpha", 8, _is_number, "a number"),
            use_rslora=flag("use_rslora"),
            rank_pattern=take("rank_pattern", {}, _dict_of(_is_rank), "a map to positive integers"),
            alpha_pattern=take("alpha_pattern", {}, _dict_of(_is_number), "a map to numbers"),
            modules_to_save=take("modules_to_save", [], _list_of(_is_text), "a list of names"),
            trainable_token_indices=take(
                "trainable_token_indices",
                None,
                lambda value: _are_ids(value) or _dict_of(_are_ids)(value),
                "a list of token ids, or a map to such lists",
            ),
            ensure_weight_tying=flag("ensure_weight_tying"),
            base_model=take("base_model_name_or_path", None, _is_text, "a string"),
        )
        if active := [key[:60] for key, value in left.items() if value and key not in INERT]:
            raise AdapterError(
                f"{CONFIG} sets {', '.join(active[:5])}, which doraserve does not implement; "
                "merge this adapter with PEFT and serve the result as a base model"
            )
        if max([config.rank, *config.rank_pattern.values()]) > MAX_RANK:
            raise TooLargeError(f"the rank is over the limit of {MAX_RANK}")
        return config

    def ranks_and_scales(self, modules: Collection[str]) -> dict[str, tuple[int, float]]:
        deadline = time.monotonic() + PATTERN_SECONDS
        ranks = _match("rank_pattern", self.rank_pattern, modules, deadline)
        alphas = _match("alpha_pattern", self.alpha_pattern, modules, deadline)
        result = {}
        for module in modules:
            rank, alpha = ranks.get(module, self.rank), alphas.get(module, self.alpha)
            result[module] = rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return result

    def saves(self, module: str) -> bool:
        """Whether `modules_to_save` names this module, or one that contains it."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def token_indices(self, module: str, is_embedding: bool) -> list[int] | None:
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            return next((ids for name, ids in indices.items() if module.endswith(name)), None)
        return indices if is_embedding else None


def _match(
    option: str, patterns: Mapping[str, Any], modules: Collection[str], deadline: float
) -> dict[str, Any]:
    """The value of the first pattern that matches each module's path, or a dotted suffix of it."""
    found: dict[str, Any] = {}
    costly = AdapterError(f"{option} has keys that are too costly to match; simplify them")
    for key, value in patterns.items():
        # Counted repeats are unrolled when a pattern is compiled, where no timeout applies.
        if len(key) > MAX_PATTERN_LENGTH or _repeats(key) > MAX_PATTERN_LENGTH:
            raise costly
        try:
            pattern = regex.compile(rf"(.*\.)?({key})$", cache_pattern=False)
            for module in modules:
                if time.monotonic() > deadline:
                    raise costly
                if module not in found and pattern.match(module, timeout=1, concurrent=True):
                    found[module] = value
        except TimeoutError:
            raise costly from None
        except (regex.error, RecursionError) as error:
            raise AdapterError(f"{option} has a key that is not a regular expression") from error
    return found


def _repeats(pattern: str) -> int:
    counts = regex.findall(r"\{(\d+)", "".join(pattern.split()))
    return math.prod(max(int(count), 1) for count in counts)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _are_ids(value: Any) -> bool:
    return _list_of(lambda item: type(item) is int and item >= 0)(value)


def _list_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(valid, value))


def _dict_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(valid, value.values()))
