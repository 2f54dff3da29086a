"""An embedding that reads its rows from the quantised head that it is tied to."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats.packing import storage_shape
from ..formats.table import FORMATS
from .layers import QuantLinear


def can_follow_a_head(module: Any) -> bool:
    """Whether it only looks rows up, or like Gemma's then multiplies them by its `embed_scale`."""
    is_scaled = type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale")
    return (type(module) is nn.Embedding or is_scaled) and module.max_norm is None


class TiedEmbedding(nn.Module):
    """It holds no weight: a token's row is that column of the head's, dequantised."""

    def __init__(self, embedding: Any, head: QuantLinear) -> None:
        super().__init__()
        self._heads = (head,)  # the model holds it already
        self.num_embeddings, self.embedding_dim = head.out_features, head.in_features
        self.padding_idx, device = embedding.padding_idx, head.packed.device
        format = FORMATS[head.weight_dtype]
        self._shape = storage_shape(format, (head.in_features, head.out_features), "nz", head.transposed)
        self._in_pairs, self._tile_width = format.bits == 4, format.tile_width
        # Every floating-point type holds these values exactly, so converting the module loses nothing.
        self.register_buffer("values", torch.tensor(format.values, dtype=torch.float32, device=device), False)
        self.register_buffer("tokens", torch.arange(head.out_features, dtype=torch.int32, device=device), False)
        scale = getattr(embedding, "embed_scale", None)
        self.register_buffer("embed_scale", None if scale is None else torch.as_tensor(scale, device=device), False)

    @property
    def head(self) -> QuantLinear:
        return self._heads[0]

    @property
    def weight(self) -> Tensor:
        return self.head.weight

    def forward(self, input: Tensor) -> Tensor:
        head, tokens = self.head, self.tokens.index_select(0, input.reshape(-1))  # that refuses an unknown token
        rows = self.values.float()[self._codes(head, tokens).int()]
        if head.offset is not None:
            rows = rows + self._factors(head, head.offset, tokens)
        rows = rows * self._factors(head, head.scale, tokens)
        rows = rows if head.order is None else rows.index_select(1, head.order.argsort())
        rows = rows.to(head._dtype).view(*input.shape, self.embedding_dim)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(rows.dtype)

    def _codes(self, head: QuantLinear, tokens: Tensor) -> Tensor:
        stored = head.packed.view(self._shape).flatten(1, 2)
        if head.transposed:
            codes = stored.index_select(1, tokens).transpose(0, 1).flatten(1)
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1) if self._in_pairs else codes
        else:
            tile, place = tokens // self._tile_width, tokens % self._tile_width
            codes = stored[tile, :, place // (1 + self._in_pairs)]
            codes = (codes >> place[:, None] % 2 * 4) & 15 if self._in_pairs else codes
        return codes[:, : self.embedding_dim]

    def _factors(self, head: QuantLinear, factors: Tensor, tokens: Tensor) -> Tensor:
        matrix, group = factors.view(-1, factors.shape[-1]), head.group_size
        side = 1 if matrix.shape[1] == self.num_embeddings else group or self.num_embeddings
        own = matrix.index_select(1, tokens // side).T
        own = (own.view(torch.float8_e8m0fnu) if own.dtype == torch.uint8 else own).float()
        return own.repeat_interleave(group, 1)[:, : self.embedding_dim] if group else own

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, weight={self.head.weight_dtype}"
