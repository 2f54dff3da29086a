"""Which layers are quantised, and the report of those that were not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..errors import ArgumentError

SKIPPED, DENSE, NOT_LINEAR = "skip names it", "it is dense in the checkpoint", "it is not a linear layer's weight"
_LEAST_SIDE = 16


@dataclass
class LayerReport:
    quantized: list[str] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)
    """With the reason for each."""
    unused: list[str] = field(default_factory=list)
    """Stored tensors that the model does without."""

    def __str__(self) -> str:
        lines = by_reason("left alone, as {}", self.left_alone)
        lines += [f"  stored, but not needed: {some_of(self.unused)}"] * bool(self.unused)
        return "\n".join([f"{len(self.quantized)} quantised layers", *lines])


def by_reason(wording: str, reasons: Mapping[str, str]) -> list[str]:
    """A report's lines: one for each reason, with some of the names that have it."""
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return [f"  {wording.format(reason)}: {some_of(each)}" for reason, each in names.items()]


def is_large(shape: Iterable[int]) -> bool:
    """Whether a tensor is a matrix, or a stack of them, that a report should name if it stays dense."""
    return sum(side >= _LEAST_SIDE for side in shape) >= 2


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def patterns_of(argument: str, patterns: str | Iterable[str]) -> list[str]:
    listed = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(pattern, str) for pattern in listed):
        raise ArgumentError(f"{argument} is {patterns!r}, but must be a name or a pattern, or a list of them.")
    return listed


def matches(name: str, pattern: str) -> bool:
    """As a whole, or in any run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def skipped(layers: Iterable[str], skip: str | Iterable[str]) -> set[str]:
    layers, found = list(layers), set()
    for pattern in patterns_of("skip", skip):
        if not (matching := {layer for layer in layers if matches(layer, pattern)}):
            raise ArgumentError(f"skip has {pattern!r}, which matches no layer. Some are {', '.join(layers[:3])}.")
        found |= matching
    return found
