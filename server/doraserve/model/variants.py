"""Turns adapters into variants: packed on the host, placed on the device, and perhaps merged."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from dora_adapters.adapter import Adapter, TokenRows
from dora_adapters.dora import Update, is_finite, merged_weight
from dora_adapters.errors import AdapterError
from dora_adapters.operator import Projection
from dora_adapters.packed import PackedAdapter
from doraserve.model.served import ServedModel
from doraserve.model.weights import OwnEmbedding, OwnHead, Variant, Weights


class Variants:
    """Nothing here writes to the model, so it may all run beside the step loop."""

    def __init__(self, model: ServedModel) -> None:
        self.model, self.layout, self.operator = model, model.layout, model.operator
        self._head = model.sites[self.layout.head]
        # An adapter's own head may have another size, so its update has a site of its own.
        self._own_head_site = len(model.sites)

    def pack(self, adapter: Adapter) -> PackedAdapter:
        """`adapter` in one buffer on the host, in the serving types."""
        sites, layout = self.model.sites, self.layout
        updates: dict[int, Update] = {}
        biases: dict[int, Tensor] = {}
        extras = self._embedding_extras(adapter) | self._head_extras(adapter)
        own_weights: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
        changed = {*adapter.updates, *(name.rpartition(".")[0] for name in adapter.parameters)}
        for path in sorted(changed & sites.keys()):
            (number, index, _), layer = sites[path], layout.layers[path]
            weight, width = adapter.parameters.get(f"{path}.weight"), layer.out_features
            if path == layout.head and weight is not None:
                number, width = self._own_head_site, len(weight)
            elif weight is not None and path in self.model.quantized:
                raise AdapterError(
                    f"it replaces the weight of {path}, which is quantised here; serve it on the "
                    "unquantised base"
                )
            elif weight is not None:
                own_weights[index][number] = layer.oriented(weight)
            if f"{path}.bias" in adapter.parameters:
                biases[number] = adapter.parameters[f"{path}.bias"].float()
            if path in adapter.updates or number in biases:
                update = adapter.updates.get(path) or Update.nothing(width, layer.in_features)
                updates[number] = self.operator.pack_update(update)
        for index, weights in own_weights.items():
            projection = self.model.projections[index]
            parts = [
                weights[site] if site in weights else self.operator.dense(projection, columns).cpu()
                for site, columns in projection.sites()
            ]
            extras[f"projection {index}"] = self.operator.pack_weight(torch.cat(parts))
        # What is left are norms, and tables of positions, which are small enough to merge.
        for name in {*adapter.parameters, *(f"{path}.weight" for path in adapter.updates)}:
            if name.rpartition(".")[0] not in (layout.embedding, *sites):
                value = adapter.merged_parameter(self.model, name)
                extras[f"parameter {name}"] = value.to("cpu", self.model.parameter(name).dtype)
        if self.operator.dtype == torch.float16:
            self._check_range(
                [*extras.values(), *(m for u in updates.values() for m in (u.a, u.b))]
            )
        packed = PackedAdapter.of(self._own_head_site + 1, updates, biases, extras)
        return packed.at(self.operator.staged(packed.buffer))

    def place(self, packed: PackedAdapter, vocab_size: int) -> Variant:
        """Copy `packed` to the device. It can serve once this returns."""
        packed = packed.at(packed.buffer.to(self.operator.device, non_blocking=True))
        extras = {name: packed.extra(name) for name in packed.extras}
        weights = self.model.base.weights
        own_projections, parameters = _named(extras, "projection"), _named(extras, "parameter")
        if own_projections or parameters:
            projections = list(weights.projections)
            for index, weight in own_projections.items():
                projections[int(index)] = replace(projections[int(index)], weight=weight)
            weights = Weights(projections, parameters)
        embedding, head = _named(extras, "embedding"), _named(extras, "head")
        variant = Variant(
            weights,
            vocab_size,
            packed,
            self._own_embedding(embedding) if embedding else None,
            self._own_head(head, vocab_size) if head else None,
        )
        self.operator.synchronize()
        return variant

    def merged_bytes(self, packed: PackedAdapter | None = None) -> int:
        """What `merge` takes on the device, for `packed` or for an adapter on every layer."""
        if self.model.quantized:
            return 0
        elements = sum(
            projection.in_features * projection.out_features
            for _, projection in self._adapted(self.model.base.weights, packed)
        )
        return elements * self.operator.dtype.itemsize

    def merge(self, variant: Variant) -> Variant:
        """`variant`, with its layers' updates folded into a separate copy of their weights.

        The embedding and the head stay as they were: they are applied to few rows, and large.
        """
        operator, packed = self.operator, variant.adapter
        if self.model.quantized:
            raise AdapterError(
                "it cannot be merged into a quantised base: quantising the merged weights would "
                "round most of the update away; serve it unmerged"
            )
        if packed is None:
            return variant
        projections = list(variant.weights.projections)
        for index, projection in self._adapted(variant.weights, packed):
            weights, biases = [], []
            for site, columns in projection.sites():
                weight, entry = operator.dense(projection, columns), packed.entries[site]
                bias = None if projection.bias is None else projection.bias[columns]
                if entry.rank:
                    weight = merged_weight(
                        weight, operator.unpack_update(packed, site, *weight.shape)
                    )
                if entry.bias:
                    bias = packed.read(entry.bias, torch.float32, len(weight))
                weights.append(weight.to(operator.dtype))
                biases.append(bias)
            self._check_range(weights)
            projections[index] = operator.stack(weights, biases, projection.first_site)
        operator.synchronize()
        return replace(
            variant, weights=Weights(projections, variant.weights.parameters, merged=True)
        )

    def _adapted(
        self, weights: Weights, packed: PackedAdapter | None
    ) -> list[tuple[int, Projection]]:
        return [
            (index, projection)
            for index, projection in enumerate(weights.projections)
            if index != self._head.projection
            and (packed is None or any(packed.entries[site].rank for site, _ in projection.sites()))
        ]

    def _check_range(self, tensors: list[Tensor]) -> None:
        if not all(is_finite(tensor) for tensor in tensors):
            raise AdapterError(f"its values overflow {self.operator.dtype}; serve a wider --dtype")

    def _embedding_extras(self, adapter: Adapter) -> dict[str, Tensor]:
        path, dtype = self.layout.embedding, self.operator.dtype
        extras = self._token_extras(adapter, path)
        if f"{path}.weight" in adapter.parameters:
            extras["table"] = adapter.parameters[f"{path}.weight"].to(dtype)
        if update := adapter.updates.get(path):
            extras |= {"a": update.a.to(dtype), "b": update.scale * update.b}
            extras |= {} if update.gain is None else {"gain": update.gain}
        return {f"embedding {name}": tensor for name, tensor in extras.items()}

    def _head_extras(self, adapter: Adapter) -> dict[str, Tensor]:
        path = self.layout.head
        extras = self._token_extras(adapter, path)
        if f"{path}.weight" in adapter.parameters:
            extras["weight"] = self.operator.pack_weight(adapter.parameters[f"{path}.weight"])
        if extras and f"{path}.bias" in self.layout.shapes:
            bias = adapter.merged_parameter(self.model, f"{path}.bias")
            extras["bias"] = bias.to("cpu", self.operator.activation_dtype)
        return {f"head {name}": tensor for name, tensor in extras.items()}

    def _token_extras(self, adapter: Adapter, path: str) -> dict[str, Tensor]:
        if path not in adapter.token_rows:
            return {}
        ids, order = adapter.token_rows[path].ids.sort()
        rows = adapter.token_rows[path].rows[order]
        return {"ids": ids, "rows": rows.to(self.operator.activation_dtype)}

    def _own_embedding(self, own: Mapping[str, Tensor]) -> OwnEmbedding:
        update = Update(own["a"], own["b"], 1.0, own.get("gain")) if "a" in own else None
        return OwnEmbedding(own.get("table"), update, _token_rows(own))

    def _own_head(self, own: Mapping[str, Tensor], vocab_size: int) -> OwnHead:
        projection, bias = None, own.get("bias")
        if "weight" in own:
            depth = self.layout.layers[self.layout.head].in_features
            projection = Projection(
                own["weight"], bias, depth, (0, vocab_size), self._own_head_site
            )
        token_bias = bias[own["ids"]] if bias is not None and "ids" in own else None
        return OwnHead(projection, _token_rows(own), token_bias)


def _named(extras: Mapping[str, Tensor], kind: str) -> dict[str, Tensor]:
    return {name.split()[1]: tensor for name, tensor in extras.items() if name.split()[0] == kind}


def _token_rows(own: Mapping[str, Tensor]) -> TokenRows | None:
    return TokenRows(own["ids"], own["rows"]) if "ids" in own else None
