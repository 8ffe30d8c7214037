"""The base model's tokenizer, and those that come with adapters."""

import hashlib
import re
import tempfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from dora_adapters.errors import AdapterError
from dora_adapters.files import CHAT_TEMPLATE, TOKENIZER, Files, digest
from dora_adapters.parsing import read_json, read_text
from doraserve.errors import StartupError

VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
REMEMBERED = 16
_BYTE_OF = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The large part of a tokenizer. Tokenizers that agree on it share one."""

    backend: tokenizers.Tokenizer

    @cached_property
    def special(self) -> frozenset[int]:
        return frozenset(token_id for token_id, token in self._added.items() if token.special)

    @cached_property
    def _added(self) -> Mapping[int, tokenizers.AddedToken]:
        return dict(self.backend.get_added_tokens_decoder())

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form lets go of the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False))

    def spelling(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece: str = self.backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    eos: int | None
    special_tokens: Mapping[str, Any]  # By role, as chat templates name them.
    chat_templates: Mapping[str, str]  # "default", and perhaps "tool_use".

    def chat_template(self, with_tools: bool) -> str | None:
        special = self.chat_templates.get("tool_use") if with_tools else None
        return special or self.chat_templates.get("default")


class Tokenizers:
    def __init__(self, model: str, revision: str | None, trust_remote_code: bool = False) -> None:
        self._vocabularies: WeakValueDictionary[bytes, Vocabulary] = WeakValueDictionary()
        self._recent: OrderedDict[str, Tokenizer] = OrderedDict()
        try:
            self._base = AutoTokenizer.from_pretrained(
                model, revision=revision, trust_remote_code=trust_remote_code
            )
            self.base = self._reduce(self._base)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot load the tokenizer of {model}: {error}") from error

    def for_adapter(self, files: Files) -> Tokenizer:
        """The adapter's own tokenizer and chat template, each where it has one."""
        tokenizer = self.base
        if own := {name: files[name] for name in TOKENIZER if name in files}:
            # Trainers copy the tokenizer into every adapter, so the same files come up often.
            key = digest(own)
            tokenizer = self._recent.pop(key) if key in self._recent else self._load(own)
            self._recent[key] = tokenizer
            if len(self._recent) > REMEMBERED:
                self._recent.popitem(last=False)
        if CHAT_TEMPLATE in files:
            template = read_text(files, CHAT_TEMPLATE)
            return replace(tokenizer, chat_templates={"default": template})
        return replace(
            tokenizer, chat_templates=tokenizer.chat_templates or self.base.chat_templates
        )

    def _load(self, own: Files) -> Tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            if not VOCABULARIES & own.keys():
                self._base.save_pretrained(folder)
                Path(folder, CHAT_TEMPLATE).unlink(missing_ok=True)
            for name, content in own.items():
                if name.endswith(".json"):
                    read_json(own, name)
                if name != "tokenizer.model":
                    content = read_text(own, name).encode()
                Path(folder, name).write_bytes(content)
            try:
                return self._reduce(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
            except Exception as error:  # The Rust library raises plain `Exception`.
                raise AdapterError(
                    f"its tokenizer cannot be loaded ({type(error).__name__}); save it again, or "
                    f"remove {', '.join(own)} to use the base model's"
                ) from error

    def _reduce(self, loaded: Any) -> Tokenizer:
        if not isinstance(loaded, PreTrainedTokenizerFast):
            raise ValueError("it has no tokenizer.json, and cannot be converted to one")
        backend = loaded.backend_tokenizer
        # Training often leaves these on in the saved file.
        backend.no_truncation()
        backend.no_padding()
        key = hashlib.sha256(backend.to_str().encode()).digest()
        vocabulary = self._vocabularies.setdefault(key, Vocabulary(backend))
        templates = loaded.chat_template or {}
        templates = {"default": templates} if isinstance(templates, str) else templates
        return Tokenizer(vocabulary, loaded.eos_token_id, loaded.special_tokens_map, templates)
