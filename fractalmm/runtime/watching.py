"""What PyTorch expects to see of a call. A kernel reads and writes memory, so its tracers and autograd see nothing."""

import sys
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError

_hidden: dict[Callable[..., Any], Callable[..., Any]] = {}


def is_watched() -> bool:
    """Whether a mode, a tracer or forward differentiation is at work. The cache of calls then leaves tensors alone."""
    torch = sys.modules["torch"]
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    # The modes that come before the dispatcher take longer to count.
    in_any_mode = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    return bool(in_any_mode and torch._ops._len_torch_dispatch_stack_pre_dispatch())


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `torch.compile`, Dynamo would follow a call into our NumPy, and run that on tensors."""
    if "torch._dynamo" in sys.modules and function not in _hidden:
        _hidden[function] = sys.modules["torch"].compiler.disable(function)
    return _hidden.get(function, function)


def has_tangent(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def check_unwatched(argument: str, tensor: Any) -> None:
    """Refuses a tensor whose gradient would be lost, or whose result a graph would hold as a constant."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{argument} requires a gradient, which fractalmm does not compute. Detach it, or use torch.no_grad()."
        )
    if not is_watched():
        return
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch._C._is_tracing() or (tracing and tracing.get_proxy_mode()):
        raise ArgumentError(
            f"{argument} is being traced, but a graph cannot record this call. Use the layers of fractalmm.torch."
        )
    if has_tangent(tensor):
        raise ArgumentError(f"{argument} has a tangent, which fractalmm does not carry forward. Detach it.")
