"""A language model's step as a function of plain tensors, which AOTInductor compiles."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from ..errors import ArgumentError, FormatError
from ..formats.files import PathLike, replacing

State = list[tuple[Tensor, Tensor, Tensor]]
"""Each layer's keys, its values, and how many tokens those hold."""
_METADATA = "fractalmm.step"


@dataclass(frozen=True)
class _Signature:
    """What a step takes. AOTInductor checks none of it, and would read whatever memory it was given."""

    batch: int
    most_tokens: int
    vocabulary: int
    device: str
    state: list[list[Any]]
    """For each layer, its tensors' shapes and dtypes."""

    def new_state(self) -> State:
        def zeros(shape: list[int], dtype: str) -> Tensor:
            return torch.zeros(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=self.device)

        return [(zeros(*keys), zeros(*values), zeros(*length)) for keys, values, length in self.state]

    def checked(self, tokens: Any, state: State) -> Tensor:
        """The tokens, contiguous."""
        if not (isinstance(tokens, Tensor) and tokens.dtype == torch.long and tokens.ndim == 2 and tokens.numel()):
            raise ArgumentError(f"tokens must be an int64 tensor of shape ({self.batch}, 1 or more).")
        if (len(tokens), str(tokens.device)) != (self.batch, self.device):
            given = f"{len(tokens)} texts on {tokens.device}"
            raise ArgumentError(f"tokens has {given}, but the step is for {self.batch} on {self.device}.")
        if not 0 <= tokens.min() <= tokens.max() < self.vocabulary:
            raise ArgumentError(f"tokens has an id outside 0 to {self.vocabulary - 1}. Use the model's own tokenizer.")
        is_in_place = all(each.is_contiguous() and each.device == tokens.device for layer in state for each in layer)
        if _described(state) != self.state or not is_in_place:
            raise ArgumentError("state is not this step's. Make one with its new_state().")
        if (total := int(state[0][2]) + tokens.shape[1]) > self.most_tokens:
            raise ArgumentError(f"the text would have {total} tokens, but most_tokens is {self.most_tokens}.")
        return tokens.contiguous()


def _described(state: State) -> list[list[Any]]:
    return [[[list(each.shape), str(each.dtype)] for each in layer] for layer in state]


class StaticStep(nn.Module):
    """`step(tokens, state)` adds the (batch, any) `tokens` to the state, and gives the logits of the next one.

    Args:
        model: A causal language model of transformers, all of whose layers have full attention.
        most_tokens: The longest text, prompt included.
        batch: How many texts run together. They have the same length.
    """

    def __init__(self, model: Any, most_tokens: int, batch: int = 1) -> None:
        super().__init__()
        self.model, self._most_tokens = model, checks.integer("most_tokens", most_tokens, 1)
        self._batch = checks.integer("batch", batch, 1)
        try:
            has_full_attention = self._has_full_attention()
            is_causal = has_full_attention and self._reads_only_earlier_tokens()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(f"model cannot run with a static cache: {error}. Use torch.compile for it.") from error
        if not has_full_attention:
            raise ArgumentError("model has layers of other kinds than full attention. Use torch.compile for it.")
        if not is_causal:
            raise ArgumentError(
                "model's logits depend on more than the tokens so far. It must be a decoder, and in eval() mode."
            )

    def _has_full_attention(self) -> bool:
        is_local = "local" in getattr(self.model.config, "attention_layers", ())  # GPT-Neo's cache does not show it
        return not is_local and all(type(layer).__name__ == "StaticLayer" for layer in self._cache().layers)

    @torch.no_grad()
    def _reads_only_earlier_tokens(self) -> bool:
        """Whether a step counts its token, and is blind to the part of the state that it has yet to write."""
        clean, dirty = self.new_state(), self.new_state()
        for _, values, _ in dirty:
            values[..., ::2] = 1  # a norm would remove what all channels share
        expected, found = (self(self._zeros(1), state) for state in (clean, dirty))
        return torch.equal(found, expected) and all(length == 1 for *_, length in clean)

    def _cache(self) -> Any:
        from transformers import StaticCache

        return StaticCache(self.model.config, self._most_tokens)

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(self._batch, count, dtype=torch.long, device=self.model.device)

    def new_state(self) -> State:
        """The state of a new text."""
        with torch.no_grad():  # a call with one token shows each layer's shapes
            self.model(self._zeros(1), cache=(cache := self._cache()))
        cache.reset()
        return [(layer.keys, layer.values, layer.cumulative_length) for layer in cache.layers]

    def forward(self, tokens: Tensor, state: State) -> Tensor:
        cache = self._cache()
        for layer, (keys, values, length) in zip(cache.layers, state, strict=True):
            layer.keys, layer.values, layer.cumulative_length, layer.is_initialized = keys, values, length, True
            layer.device, layer.dtype = keys.device, keys.dtype
        return self.model(tokens, cache=cache, logits_to_keep=1).logits[:, -1]

    def package(self, path: PathLike) -> CompiledStep:
        """Has AOTInductor compile the step, weights included, into the `.pt2` file at `path`, and opens that."""
        if not (path := os.path.expanduser(path)).endswith(".pt2"):
            raise ArgumentError(f"path is {path!r}, but AOTInductor needs it to end with .pt2.")
        tokens, state, shapes = self._zeros(2), self.new_state(), torch.export.ShapesCollection()
        shapes[tokens] = {1: torch.export.Dim("tokens", max=self._most_tokens)}
        vocabulary = self.model.get_input_embeddings().num_embeddings
        signature = _Signature(self._batch, self._most_tokens, vocabulary, str(tokens.device), _described(state))
        settings = {"aot_inductor.metadata": {_METADATA: json.dumps(asdict(signature))}}
        with torch.no_grad(), replacing(Path(path)) as staged:
            program = torch.export.export(self, (tokens, state), dynamic_shapes=shapes)
            torch._inductor.aoti_compile_and_package(program, package_path=str(staged), inductor_configs=settings)
        return CompiledStep(path)


class CompiledStep:
    """The step that `StaticStep.package` wrote at `path`. It is called alike, and needs no transformers."""

    def __init__(self, path: PathLike) -> None:
        from torch._inductor import aoti_load_package

        self._compiled = aoti_load_package(os.path.expanduser(path))
        if (stored := self._compiled.get_metadata().get(_METADATA)) is None:
            raise FormatError(f"{path} is not from StaticStep.package. Open it with aoti_load_package.")
        self._signature = _Signature(**json.loads(stored))

    def new_state(self) -> State:
        """The state of a new text."""
        return self._signature.new_state()

    def __call__(self, tokens: Tensor, state: State) -> Tensor:
        return self._compiled(self._signature.checked(tokens, state), state)
