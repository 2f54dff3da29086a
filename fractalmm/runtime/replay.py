"""Calls that look like an earlier one skip its checks, which take longer than a small kernel runs.

Every rule on arguments depends only on their types, shapes, strides and devices. So a front end checks a call in
full once, and if the kernel then read the caller's own arrays, the next such call hands it their addresses.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from .arrays import as_numpy, data_address, like
from .library import Entry, address_of, own_workspace
from .tensor_memory import mark_written

Look = tuple[Any, list[int]]
"""All that the rules see of some arguments, or None if that is not known; and the addresses of their arrays."""

_MOST_PLANS = 4096
_MAPPED_BYTES = 16 << 20
"""Around here, each new array is new pages. NumPy asks for huge ones, and PyTorch does not."""
_PLAIN = {int, bool, str, type}
_TENSORS: set[type] = set()


def look_at(values: Sequence[Any]) -> Look:
    form: list[Any] = []
    addresses: list[int] = []
    for value in values:
        if value is None:
            form.append(None)
        elif (kind := type(value)) is np.ndarray:
            form += value.dtype, value.shape, value.strides, value.flags.num
            addresses.append(data_address(value))
        elif kind in _TENSORS:
            try:
                form += value.dtype, value.shape, value.stride(), value.is_cpu, value.requires_grad or value.is_neg()
                addresses.append(value.data_ptr())
            except RuntimeError:  # it is sparse, or wrapped by a transform
                return None, []
            if form[-1] and (value.is_neg() or sys.modules["torch"].is_grad_enabled()):
                return None, []
        elif kind in _PLAIN:
            form += kind, value
        elif known := getattr(value, "look", None):
            form.append(known[0])
            addresses += known[1]
        else:
            return look_at(values) if _learn(value) else (None, [])
    return tuple(form), addresses


def _learn(value: Any) -> bool:
    """Whether `value` is a dtype, or one of PyTorch's plain tensors. PyTorch may be imported after us."""
    torch, kind = sys.modules.get("torch"), type(value)
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        _TENSORS.add(kind)
    elif isinstance(value, np.dtype) or (torch and kind is torch.dtype):
        _PLAIN.add(kind)
    return kind in _TENSORS or kind in _PLAIN


class Plans[Plan](dict[Any, Plan]):
    """What a front end has found out, by the form of the arguments."""

    def __init__(self) -> None:
        _all_plans[id(self)] = self

    def keep(self, form: Any, plan: Plan) -> None:
        if len(self) >= _MOST_PLANS:
            self.clear()
        if form is not None:
            self[form] = plan


_all_plans: WeakValueDictionary[int, Plans[Any]] = WeakValueDictionary()


def forget_plans() -> None:
    for reference in _all_plans.valuerefs():
        if plans := reference():
            plans.clear()


def tensor_allocator(template: Any, shape: Sequence[int]) -> Callable[[], Any]:
    """What gives a new tensor of `template`'s dtype, on the CPU."""
    if prod(shape) * template.itemsize < _MAPPED_BYTES:
        return partial(template.new_empty, *shape)
    return lambda: like(np.empty(shape, as_numpy("y", template).dtype), template)


@dataclass(frozen=True, slots=True)
class Replay:
    """A launch that read the caller's own arrays."""

    function: Entry
    rows: int
    workspace_size: int
    sizes: list[int]
    """Of the inputs, in bytes."""
    result_size: int
    empty: Callable[[], Any]
    address: Callable[[Any], int]

    @staticmethod
    def of(entry: Entry, rows: int, inputs: list[Any], y: Any, addresses: list[int], buffers: int = 0) -> Any:
        """None unless `addresses` are those of the `inputs`, and perhaps y. The kernel takes `buffers` more arrays."""
        plain = getattr(entry, "by_address", None)
        if not plain or addresses != [address_of(array) for array in (*inputs, y)[: max(len(addresses), len(inputs))]]:
            return None
        function, sizes = plain.function(plain.scalars + len(inputs) + buffers + 2), [array.nbytes for array in inputs]
        if isinstance(y, np.ndarray):
            allocator: Any = partial(np.empty, y.shape, y.dtype), data_address
        elif type(y) in _TENSORS:
            allocator = tensor_allocator(y.new_empty(0), y.shape), type(y).data_ptr
        else:
            return None
        return Replay(function, rows, plain.workspace_size(rows), sizes, y.nbytes, *allocator)

    def result(self, addresses: list[int], out: Any) -> Any:
        """`out`, or a new array whose address is appended; or None if this call must go the long way."""
        if out is None:
            addresses.append(self.address(y := self.empty()))
        if not all(addresses):  # a tensor's storage may have been freed, and one of PyTorch's modes may give none
            return None
        if out is None:
            return y
        first = addresses[-1]
        end = first + self.result_size
        for address, size in zip(addresses, self.sizes, strict=False):
            if address < end and first < address + size:
                return None
        if type(out) is not np.ndarray or out.base is not None:
            mark_written(out)
        return out


Launch = Callable[[Entry, int, list[Any], Any], None]
"""It runs a kernel's entry on a number of rows, the inputs and y."""


class Replays:
    """A front end of the weight-quantised matmul.

    `checked(*values, launch)` is its whole call. The arrays among `values` are in the kernel's order, and the last
    value is `out`.
    """

    def __init__(self, checked: Callable[..., Any]) -> None:
        self._checked, self._plans = checked, Plans[Replay]()

    def __call__(self, *values: Any, look: Look | None = None, workspace: int = 0) -> Any:
        form, addresses = look or look_at(values)
        plan = self._plans.get(form)
        if plan and (y := plan.result(addresses, values[-1])) is not None:
            plan.function(plan.rows, *addresses, workspace or own_workspace(plan.workspace_size))
            return y
        launches = []

        def launch(entry: Entry, rows: int, inputs: list[Any], y: Any) -> None:
            entry(rows, *inputs, y, workspace=workspace)
            launches.append((entry, rows, inputs, y))

        result = self._checked(*values, launch)
        if form is not None and launches and not plan:
            entry, rows, inputs, y = launches[0]
            self._plans.keep(form, Replay.of(entry, rows, inputs, result if values[-1] is None else y, addresses))
        return result
