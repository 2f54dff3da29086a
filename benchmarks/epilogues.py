"""Each built-in epilogue beside the plain matmul, and beside that followed by compiled PyTorch."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import fractalmm as fm
from fractalmm.tuning.measure import race, rotation, seconds_of

SHAPES, ROWS = ((1024, 4096), (4096, 4096)), (1, 16, 256)
_SECONDS, _LEAST_ROUNDS = 0.5, 15


def _swiglu(y: Any) -> Any:
    gate, up = y.chunk(2, -1)
    return functional.silu(gate) * up


def _clamped_swiglu(y: Any) -> Any:
    gate, up = y.chunk(2, -1)
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


_IN_PYTORCH: dict[str, Any] = {
    "residual": torch.add,
    **{name: getattr(functional, name) for name in ("relu", "gelu", "silu")},
    "swiglu": _swiglu,
    "clamped_swiglu": _clamped_swiglu,
}


def _row(name: str, k: int, n: int, m: int, after: Any) -> dict[str, Any]:
    w = fm.WeightQuantMatmul(k, n, group_size=128).random_weights(np.random.default_rng(0))["w"]
    x, operands = torch.randn(m, k).bfloat16(), [torch.randn(m, n).bfloat16()] * (name == "residual")
    cold, epilogue = rotation(w, w.nbytes), getattr(fm.epilogues, name)(*operands)
    multiply = partial(fm.weight_quant_matmul, x)
    exact = multiply(w, out_dtype="float32")
    torch.testing.assert_close(
        multiply(w, epilogue=epilogue), _IN_PYTORCH[name](exact, *operands).bfloat16(), atol=1e-2, rtol=1e-2
    )
    calls = {
        "fused": lambda: multiply(next(cold), epilogue=epilogue),
        "plain": lambda: multiply(next(cold)),
        "PyTorch": lambda: after(multiply(next(cold)), *operands),
    }
    for call in calls.values():
        call()
    # One call a turn. With longer ones, a neighbour that is busy every 100 ms could meet one contender in each round.
    times = race(calls, _SECONDS, max(_LEAST_ROUNDS, int(_SECONDS / seconds_of(calls["plain"]))))
    return {"epilogue": name, "k": k, "m": m} | {each: times[each] / times["plain"] for each in ("fused", "PyTorch")}


def run() -> Iterator[dict[str, Any]]:
    for name, function in _IN_PYTORCH.items():
        torch.compiler.reset()
        after = torch.compile(lambda *given, function=function: function(*given), dynamic=False)
        yield from (_row(name, *shape, m, after) for shape, m in product(SHAPES, ROWS))
