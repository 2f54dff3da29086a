"""Brings the manifest of an earlier format of package up to date. Its libraries are used as they are."""

from typing import Any

from ..operators import KINDS


def _to_version_2(record: dict[str, Any]) -> None:
    """Version 1's per_tensor kernels gather no scale."""
    if record["signature"].get("mode") == "per_tensor":
        record["signature"]["local_scale"] = True


def _to_version_3(record: dict[str, Any]) -> None:
    """Earlier kernels take their arguments in another order, and may write to a shard that they gather in place."""
    symbols = KINDS[record["kind"]](**record["signature"]).symbols.values()
    factors = "x1_scale", "x2_scale", "scale", "offset", "order", "bias", "quant_scale", "quant_offset"
    arrays = ["workspace", "x", "w", *(name for name in factors if name in symbols), "y"]
    shards = [name for name in ("x1_scale_shard", "x_shard") if name in symbols]
    for variants, own in (("variants", arrays), ("gpu_variants", [*arrays, "launcher"])):
        arguments = [*own, "ranks", "m", *shards, "rank", "chunk_rows", "transport"] if shards else ["m", *own]
        gathering = record.get(variants.replace("variants", "gathering"), {})
        for variant in record.setdefault(variants, []):
            variant.update(arguments=arguments, gathers_in_place=False, gathering=gathering)


_STEPS = _to_version_2, _to_version_3


def migrate(manifest: dict[str, Any]) -> None:
    for step in _STEPS[manifest["version"] - 1 :]:
        for record in manifest["operators"].values():
            step(record)
    manifest.setdefault("runtimes", {})
