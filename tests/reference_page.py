"""Prints docs/reference.md, from the docstrings of the public names. `make reference` runs it."""

import annotationlib
import dataclasses
import inspect
import re

import fractalmm as fm
import fractalmm.torch
from fractalmm.relax import QuantizeMatmuls, ranks

INTRODUCTION = """# Reference

`make reference` generates this page from the docstrings. [torch_npu's functions](vendor.md#torch_npus-functions) and
[the two-phase calls](vendor.md#the-two-phase-calls) have the vendor's arguments.
"""
_BUILT_IN = "residual", "relu", "gelu", "gelu_tanh", "silu", "swiglu", "clamped_swiglu"
_IN_TORCH = "FractalConfig", *(name for name in fractalmm.torch.__all__ if not name.startswith("npu_"))
MODULES = {
    "fractalmm": {name: getattr(fm, name) for name in fm.__all__ if name != "epilogues"},
    "fractalmm.epilogues": {name: getattr(fm.epilogues, name) for name in _BUILT_IN},
    "fractalmm.torch": {name: getattr(fractalmm.torch, name) for name in _IN_TORCH},
    "fractalmm.relax": {"QuantizeMatmuls": QuantizeMatmuls, "ranks": ranks},
}


def signature_of(value):
    """Without annotations. It is None for a class that users do not construct."""
    if value in (fm.Kernel, fm.StackedWeight) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    signature = inspect.signature(value, annotation_format=annotationlib.Format.FORWARDREF)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return inspect.Signature(
        [each.replace(default=...) if inspect.isfunction(each.default) else each for each in parameters]
    )


def _entry(name, value):
    signature, text = signature_of(value), inspect.cleandoc(value.__doc__)
    if dataclasses.is_dataclass(value) and fm.WeightQuantMatmul in value.__mro__[1:]:
        signature = "(k, n, ...)"
    text = re.sub(r"\n {8}", " ", text).replace("Args:\n", "").replace("Returns:\n    ", "Returns: ")
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    call = f"`{name}{signature}`\n\n".replace("Ellipsis", "...") if signature is not None else ""
    return f"### {name}\n\n{call}{text}\n"


def page():
    parts = [INTRODUCTION]
    for module, values in MODULES.items():
        order = sorted(values, key=lambda name: (signature_of(values[name]) is None, name[0].isupper(), name))
        parts += [f"## {module}\n", *(_entry(name, values[name]) for name in order)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
