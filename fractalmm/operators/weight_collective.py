"""What the collectives on a quantised weight share: their inputs, and the rules for those."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..formats.weights import QuantizedWeight
from ..runtime.call import Bound, Key
from .base import Arguments
from .epilogue import key_parts
from .weight_quant import WeightQuantMatmul

_LEFT_OUT = "quant_scale", "quant_offset"


@dataclass(frozen=True)
class WeightQuantCollective(WeightQuantMatmul):
    INPUTS = tuple(each for each in WeightQuantMatmul.PARAMETERS[:-1] if each.name not in _LEFT_OUT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quant_scale:
            raise ArgumentError("quant_scale is set, which a collective does not take. For int8 y, use an epilogue.")

    @classmethod
    def bind_alone(
        cls, compiled: Any, rows_of_y: Callable[..., Any], x: Any, w: Any, bias: Any, *options: Any
    ) -> tuple[dict[str, Any], Bound]:
        """By the rules of `WeightQuantMatmul`, with its `activations`, `epilogue` and `out_dtype`; and its fields."""
        # Each rank has its own weight's order, so the kernel must apply it: x cannot be reordered before it travels.
        ordered = compiled and replace(compiled, order=w.order is not None)
        op, rows, inputs = WeightQuantMatmul.bind(ordered, x, w, bias, None, None, *options, rows_of_y)  # type: ignore[call-arg]
        named = dict(zip(WeightQuantMatmul.inputs(), inputs, strict=True))
        return asdict(op), Bound(op, rows, [named[each.name] for each in cls.INPUTS])

    @staticmethod
    def call_key(form: str, x: Any, w: Any, bias: Any, epilogue: Any, out_dtype: Any) -> Key:
        weight, codes, scale, offset, order = w.call_key if isinstance(w, QuantizedWeight) else ("", *[None] * 4)
        form, a0, a1, a2, a3 = key_parts(f"{form} {weight}", epilogue, out_dtype, x)
        return form, x, codes, scale, offset, order, bias, a0, a1, a2, a3, None

    def exported_key(self, x: Any, weight: Any, scale: Any, offset: Any, order: Any, bias: Any, epilogue: Any) -> Key:
        """An order is checked by its values, so a call that passes one is not cached."""
        form, *arrays = self.weight_key(weight, scale, offset, order)
        form, *operands = key_parts(form, epilogue, None, x)
        return form if order is None else None, x, *arrays, bias, *operands, None

    def random_weights(self, rng: np.random.Generator) -> Arguments:
        return {name: value for name, value in super().random_weights(rng).items() if name not in _LEFT_OUT}
