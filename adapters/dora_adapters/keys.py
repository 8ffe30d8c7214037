"""What a tensor is, from its name, in each spelling that trainers save."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from torch import Tensor

from dora_adapters.errors import AdapterError


class Role(Enum):
    A = "lora_A"
    B = "lora_B"
    B_BIAS = "lora_B.bias"
    MAGNITUDE = "lora_magnitude_vector"
    TOKEN_ROWS = "trainable_tokens_delta"
    # For the last three, the path is a parameter's and not a module's.
    SAVED = "modules_to_save"
    UNDERLYING = "base_layer"
    PLAIN = "parameter"


class Saved(NamedTuple):
    key: str
    tensor: Tensor


_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)?base_model\.model\.")
_NAME = r"(\.(?P<name>(?!weight$|bias$)[^.]+))?"
_SPELLINGS = [
    (role, re.compile(rf"(?P<path>.+?)\.{ending}"))
    for role, ending in [
        (Role.A, rf"lora_(embedding_)?A{_NAME}(\.weight)?"),
        (Role.B, rf"lora_(embedding_)?B{_NAME}(\.weight)?"),
        (Role.B_BIAS, rf"lora_B{_NAME}\.bias"),
        (Role.MAGNITUDE, rf"(lora_magnitude_vector{_NAME}|weight_m_wdecomp)(\.weight)?"),
        (Role.TOKEN_ROWS, rf"token_adapter\.trainable_tokens_delta{_NAME}"),
        (Role.SAVED, r"modules_to_save(\.default)?(?P<rest>\..+)"),
        (Role.UNDERLYING, r"((token_adapter\.)?base_layer|original_module)(?P<rest>\..+)"),
    ]
]
MAX_KEY_LENGTH = 512


def classify(tensors: Mapping[str, Tensor]) -> dict[Role, dict[str, Saved]]:
    """The tensors by role, and then by their path in the base model."""
    found: dict[Role, dict[str, Saved]] = {role: {} for role in Role}
    names = set()
    for key, tensor in tensors.items():
        if len(key) > MAX_KEY_LENGTH:
            raise AdapterError(f"a tensor's name is longer than {MAX_KEY_LENGTH} characters")
        if key.endswith((".dora_scale", ".lora_down.weight", ".lora_up.weight")):
            raise AdapterError(
                f"{key} is in the LyCORIS format, whose dora_scale is normed over the other "
                "axis; train or export the adapter with PEFT"
            )
        if key.endswith((".lora_a", ".lora_b")):
            raise AdapterError(f"{key} is in the MLX format; convert the adapter to PEFT's")
        role, path, name = _parse(_PREFIX.sub("", _WRAPPERS.sub("", key)))
        names.add(name)
        if path in found[role] or len(names - {None}) > 1:
            raise AdapterError(f"{key} belongs to a second adapter in one file; save each alone")
        found[role][path] = Saved(key, tensor)
    return found


def _parse(key: str) -> tuple[Role, str, str | None]:
    for role, spelling in _SPELLINGS:
        if match := spelling.fullmatch(key):
            parts = match.groupdict()
            return role, parts["path"] + parts.get("rest", ""), parts.get("name")
    return Role.PLAIN, key, None
