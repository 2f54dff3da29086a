"""The Relax front end: a pass that turns a module's matmuls by constants into calls of our kernels."""

from .. import ir  # noqa: F401  (it must be the first to import TVM)
from .communicators import ranks
from .quantize_matmuls import QuantizeMatmuls

__all__ = ["QuantizeMatmuls", "ranks"]
