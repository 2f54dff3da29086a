"""A language model's step as a function of plain tensors, which `torch.export` needs."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from ..errors import ArgumentError

State = list[tuple[Tensor, Tensor, Tensor]]
"""Each layer's keys, its values, and how many tokens those hold."""


class StaticStep(nn.Module):
    """`step(tokens, state)` adds the (batch, any) `tokens` to the state, and gives the logits of the next one."""

    def __init__(self, model: Any, most_tokens: int, batch: int = 1) -> None:
        super().__init__()
        self.model, self._most_tokens = model, checks.integer("most_tokens", most_tokens, 1)
        self._batch = checks.integer("batch", batch, 1)
        if any(type(layer).__name__ != "StaticLayer" for layer in self._cache().layers):
            raise ArgumentError("model has layers of other kinds than full attention. Use torch.compile for it.")

    def _cache(self) -> Any:
        from transformers import StaticCache

        return StaticCache(self.model.config, self._most_tokens)

    def new_state(self) -> State:
        """For a new text. A call with one token shows each layer's shapes."""
        with torch.no_grad():
            self.model(
                torch.zeros(self._batch, 1, dtype=torch.long, device=self.model.device), cache=(cache := self._cache())
            )
        cache.reset()
        return [(layer.keys, layer.values, layer.cumulative_length) for layer in cache.layers]

    def forward(self, tokens: Tensor, state: State) -> Tensor:
        cache = self._cache()
        for layer, (keys, values, length) in zip(cache.layers, state, strict=True):
            layer.keys, layer.values, layer.cumulative_length, layer.is_initialized = keys, values, length, True
            layer.device, layer.dtype = keys.device, keys.dtype
        return self.model(tokens, cache=cache, logits_to_keep=1).logits[:, -1]
