"""Binds every tensor of a checkpoint to the base model, as PEFT would, or refuses the whole."""

from dataclasses import replace

import torch
from torch import Tensor

from dora_adapters import dora
from dora_adapters.adapter import Adapter, Kind, TokenRows
from dora_adapters.base import Base, Layer
from dora_adapters.config import AdapterConfig
from dora_adapters.dora import Update
from dora_adapters.errors import AdapterError
from dora_adapters.files import CONFIG, Files
from dora_adapters.keys import Role, Saved, classify
from dora_adapters.parsing import read_json, read_tensors

OTHER_BASE = "was it trained on this base model?"


def bind(files: Files, base: Base) -> Adapter:
    config = AdapterConfig.parse(read_json(files, CONFIG))
    return bind_tensors(config, read_tensors(files), base)


def bind_tensors(config: AdapterConfig, tensors: dict[str, Tensor], base: Base) -> Adapter:
    if not tensors:
        raise AdapterError("the adapter has no tensors; save it again")
    saved = classify(tensors)
    for key, tensor in tensors.items():
        _check_values(key, tensor)
    return _Binder(config, saved, base).bind()


def _check_values(key: str, tensor: Tensor) -> None:
    if tensor.numel() == 0:
        raise AdapterError(
            f"{key} has shape {list(tensor.shape)}, as when saved under ZeRO-3 without "
            "gathering; set stage3_gather_16bit_weights_on_model_save and save it again"
        )
    if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        raise AdapterError(f"{key} is {tensor.dtype}; save it as float32, float16 or bfloat16")
    if not dora.is_finite(tensor):
        raise AdapterError(f"{key} holds NaN or infinity; use an earlier checkpoint")


def _shaped(saved: Saved, *shape: int) -> Tensor:
    if saved.tensor.shape != shape:
        raise AdapterError(
            f"{saved.key} has shape {list(saved.tensor.shape)}, but the base model and {CONFIG} "
            f"need {list(shape)}; {OTHER_BASE}"
        )
    return saved.tensor


class _Binder:
    def __init__(
        self, config: AdapterConfig, saved: dict[Role, dict[str, Saved]], base: Base
    ) -> None:
        self.config, self.base, self.layout = config, base, base.layout
        self.tables = (self.layout.embedding, self.layout.head)
        self.saved: dict[Role, dict[str, Saved]] = {role: {} for role in saved}
        self.saved_as: dict[str, str] = {}  # The config's patterns are for these names.
        for role, by_name in saved.items():
            for name, tensor in by_name.items():
                if (path := self.layout.resolve(name)) is None:
                    continue
                if self.saved_as.setdefault(path, name) != name:
                    raise AdapterError(f"{path} is saved under two prefixes; keep one of them")
                self.saved[role][path] = tensor
        self.is_renamed = any(path != name for path, name in self.saved_as.items())
        if not self.saved_as:
            raise AdapterError("the adapter changes nothing that text passes through")

    def bind(self) -> Adapter:
        saved_parameters = self._saved_parameters()
        vocab_size = self._vocab_size(saved_parameters)
        parameters = {
            name: _shaped(saved, *self._shape(name, vocab_size))
            for name, saved in saved_parameters.items()
        }
        updates = self._updates(vocab_size)
        token_rows = self._token_rows(vocab_size, updates)
        self._drop_unchanged(parameters, token_rows, updates)
        for path, saved in self.saved[Role.B_BIAS].items():
            name, update = f"{path}.bias", updates[path]
            bias = update.scale * _shaped(saved, len(update.b)).float()
            if name in self.layout.shapes:
                bias += parameters.get(name, self.base.parameter(name).cpu())
            parameters[name] = bias
        for path, saved in self.saved[Role.MAGNITUDE].items():
            own = parameters.get(f"{path}.weight")
            updates[path] = replace(updates[path], gain=self._gain(path, updates[path], saved, own))
        kind: Kind = "dora" if self.config.use_dora else "lora"
        return Adapter(kind, self.config.base_model, vocab_size, updates, token_rows, parameters)

    def _is_copied(self, path: str) -> bool:
        """Whether PEFT gives this module a weight of its own, apart from the base's."""
        tying = self.layout.tied and self.config.ensure_weight_tying and path in self.tables
        paths = self.tables if tying else [path]
        return any(self.config.saves(name) for x in paths for name in self._spellings(x))

    def _spellings(self, path: str) -> list[str]:
        """The names that the config may know a module by."""
        return self.layout.spellings(path) if self.is_renamed else [path]

    def _saved_parameters(self) -> dict[str, Saved]:
        """Whole parameters. A trained copy wins over the frozen one that it was made from."""
        underlying, plain = self.saved[Role.UNDERLYING], self.saved[Role.PLAIN]
        parameters = underlying | plain | self.saved[Role.SAVED]
        for name, saved in parameters.items():
            if name not in self.layout.shapes:
                raise AdapterError(f"{saved.key} fits nothing in the base model; {OTHER_BASE}")
        if self.layout.tied:
            names = [f"{path}.weight" for path in self.tables]
            frozen = [f"{path}.weight" for path in self.tables if not self._is_copied(path)]
            shared = [underlying[name] for name in names if name in underlying]
            shared += [plain[name] for name in frozen if name in plain]
            if any(not torch.equal(shared[0].tensor, other.tensor) for other in shared[1:]):
                raise AdapterError(
                    f"{shared[0].key} and {shared[-1].key} differ, but the base model ties them; "
                    f"add both modules to modules_to_save in {CONFIG}"
                )
            if shared:
                parameters |= dict.fromkeys(frozen, shared[0])
        for name in self.layout.shapes:
            if name not in parameters and self._is_copied(name.rpartition(".")[0]):
                raise AdapterError(f"modules_to_save covers {name}, which was not saved")
        return parameters

    def _vocab_size(self, parameters: dict[str, Saved]) -> int:
        embedding, head = (
            parameters[name].tensor.shape[:1]
            if name in parameters
            else self.layout.shapes[name][:1]
            for name in (f"{path}.weight" for path in self.tables)
        )
        if embedding != head or not head:
            raise AdapterError(
                f"the embedding has {list(embedding)} rows and the head {list(head)}; save the "
                "adapter with save_embedding_layers=True"
            )
        return head[0]

    def _shape(self, name: str, vocab_size: int) -> tuple[int, ...]:
        shape = self.layout.shapes[name]
        return (vocab_size, *shape[1:]) if name.rpartition(".")[0] in self.tables else shape

    def _layer(self, path: str, key: str, vocab_size: int) -> Layer:
        if path not in self.layout.layers:
            raise AdapterError(
                f"{key} is for {path}, which is no linear layer or embedding of the base "
                f"model; {OTHER_BASE}"
            )
        layer = self.layout.layers[path]
        if path == self.layout.embedding:
            return replace(layer, in_features=vocab_size)
        return replace(layer, out_features=vocab_size) if path == self.layout.head else layer

    def _updates(self, vocab_size: int) -> dict[str, Update]:
        a, b, magnitudes, biases = (
            self.saved[role] for role in (Role.A, Role.B, Role.MAGNITUDE, Role.B_BIAS)
        )
        if magnitudes and not self.config.use_dora:
            raise AdapterError(
                f'the adapter has magnitudes, but {CONFIG} lacks "use_dora": true, as torchtune\'s '
                "exports do; add it"
            )
        if biases and self.config.use_dora:
            raise AdapterError("lora_bias is not defined for DoRA; train without it")
        keys = {path: saved.key for path, saved in (biases | magnitudes | b | a).items()}
        layers = {path: self._layer(path, key, vocab_size) for path, key in keys.items()}
        updates = {}
        ranks_and_scales = self.config.ranks_and_scales([self.saved_as[path] for path in keys])
        for path in keys:
            rank, scale = ranks_and_scales[self.saved_as[path]]
            width, depth = layers[path].out_features, layers[path].in_features
            if self.config.use_dora and path not in magnitudes:
                raise AdapterError(
                    f"{CONFIG} sets use_dora, but {path} has no lora_magnitude_vector; save the "
                    "adapter again, or set use_dora to false if it is a LoRA"
                )
            if path in a and path in b:
                matrices = _shaped(a[path], rank, depth), _shaped(b[path], width, rank)
                updates[path] = Update(matrices[0].float(), matrices[1].float(), scale)
            elif self.config.authors_format and path not in a and path not in b:
                updates[path] = Update.nothing(width, depth)
            else:
                missing = "lora_B" if path in a else "lora_A"
                raise AdapterError(f"{keys[path]} has no {missing}; save the adapter again")
        tying = self.layout.tied and self.config.ensure_weight_tying
        if tying and sum(path in updates for path in self.tables) == 1:
            raise AdapterError(
                "ensure_weight_tying is set, but only one of the embedding and the head has "
                "tensors; save the adapter again"
            )
        return updates

    def _token_rows(self, vocab_size: int, updates: dict[str, Update]) -> dict[str, TokenRows]:
        embedding, head = self.tables
        found = {}
        for path, saved in self.saved[Role.TOKEN_ROWS].items():
            ids = self.config.token_indices(self.saved_as[path], is_embedding=path == embedding)
            if ids is None and self.layout.tied and path == head:
                ids = self.config.token_indices(self.saved_as.get(embedding, embedding), True)
            if path not in self.tables or path in updates:
                raise AdapterError(f"{saved.key} is not for an embedding or a head without LoRA")
            if not ids or max(ids) >= vocab_size or len(set(ids)) < len(ids):
                raise AdapterError(
                    f"{saved.key} needs trainable_token_indices in {CONFIG} to list distinct ids "
                    f"below {vocab_size}"
                )
            width = self.layout.layers[embedding].out_features
            found[path] = TokenRows(torch.tensor(ids), _shaped(saved, len(ids), width))
        if self.config.trainable_token_indices and not found:
            raise AdapterError("trainable_token_indices is set, but no such rows were saved")
        if self.layout.tied and embedding in found and head not in found:
            if head in updates or self._is_copied(head):
                raise AdapterError(
                    "trainable_token_indices on a tied model cannot be combined with LoRA or "
                    "modules_to_save on the head; use one of them"
                )
            found[head] = found[embedding]
        return found

    def _drop_unchanged(
        self,
        parameters: dict[str, Tensor],
        token_rows: dict[str, TokenRows],
        updates: dict[str, Update],
    ) -> None:
        """Keep only what differs from the base: of a table that merely grew, the new rows."""
        for name, value in list(parameters.items()):
            frozen, path = self.base.parameter(name), name.rpartition(".")[0]
            common = min(len(value), len(frozen))
            if not torch.equal(value[:common].to(frozen), frozen[:common]):
                continue
            if len(value) != len(frozen) and (
                path in updates or f"{path}.bias" in self.layout.shapes
            ):
                continue
            del parameters[name]
            if len(value) > common:
                ids, rows = token_rows.get(path, (torch.arange(0), value[:0]))
                added = torch.arange(common, len(value))
                added = added[~torch.isin(added, ids)]
                token_rows[path] = TokenRows(
                    torch.cat([ids, added]), torch.cat([rows, value[added]])
                )

    def _gain(self, path: str, update: Update, saved: Saved, own: Tensor | None) -> Tensor:
        """g = m / ||W + sBA||, where W is the adapter's own weight if it has one."""
        width = len(update.b)
        if saved.tensor.shape not in ((width, 1), (1, width)):
            _shaped(saved, width)
        if own is None:
            update = update.to(self.base.device)
            terms = self.base.squared_norm(path), self.base.projected(path, update.a)
        else:
            own = self.layout.layers[path].oriented(own)
            terms = dora.squared_norm(own), dora.projected(own, update.a)
        norm = dora.adapted_norm(update, *terms)
        if not dora.is_finite(norm):
            rows = norm.isnan()
            weight = self.base.weight(path) if own is None else own
            norm[rows] = dora.dense_norm(weight[rows], replace(update, b=update.b[rows]))
        gain = saved.tensor.float().flatten() / norm.cpu()
        if not (dora.is_finite(gain) and dora.is_finite(norm)):
            raise AdapterError(
                f"{path} has an output whose norm is zero or overflows, so its direction is "
                "undefined; leave this module out of DoRA's targets"
            )
        return gain
