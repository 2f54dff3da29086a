"""Which layers are quantised, and the report of those that were not."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..errors import ArgumentError


@dataclass
class LayerReport:
    quantized: list[str] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)
    """With the reason for each."""

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.left_alone.items():
            by_reason[reason].append(name)
        lines = [
            f"  left alone, as {reason}: {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
            for reason, names in by_reason.items()
        ]
        return "\n".join([f"{len(self.quantized)} quantised layers", *lines])


def skipped(layers: Iterable[str], skip: str | Iterable[str]) -> set[str]:
    """Those that a pattern matches: as a whole, or in any run of the name's dotted parts."""
    layers, found = list(layers), set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matching = {layer for layer in layers if fnmatchcase(f".{layer}.", f"*.{pattern}.*")}
        if not matching:
            raise ArgumentError(f"skip has {pattern!r}, which matches no layer. Some are {', '.join(layers[:3])}.")
        found |= matching
    return found
