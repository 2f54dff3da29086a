"""Weights in a safetensors file, with what it takes to read them in its metadata."""

import json
import mmap
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from .. import checks
from ..errors import ArgumentError, FormatError
from ..runtime.arrays import as_array, dense, to_host
from .files import PathLike, replacing
from .packing import Packed
from .stacked import StackedWeight
from .table import FORMATS, FP8
from .weights import QuantizedWeight

VERSION = 3
"""A file says the least that it needs: 2 for a weight with an `order`, and 3 for an FP8 `QuantizedWeight`."""
_KEY = "fractalmm"
_ARRAY_TYPES = (
    *(name for name in FORMATS if name != "hifloat8"),
    "float64",
    "int32",
    "int64",
    "uint8",
    "int16",
    "bool",
)

Weight = QuantizedWeight | Packed | np.ndarray


def _parts(name: str, weight: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A weight's description, and its arrays by their tensors' names."""
    if isinstance(weight, QuantizedWeight):
        fields, _ = _parts(name, weight.packed)
        parts = {"data": weight.packed.data, "scale": weight.scale, "offset": weight.offset, "order": weight.order}
        arrays = {f"{name}.{part}": to_host(array) for part, array in parts.items() if array is not None}
        return fields | {"group_size": weight.group_size} | ({} if weight.order is None else {"order": True}), arrays
    if isinstance(weight, Packed):
        fields = {field: getattr(weight, field) for field in ("dtype", "shape", "layout", "transposed")}
        return fields, {f"{name}.data": to_host(weight.data)}
    if isinstance(weight, StackedWeight):
        raise ArgumentError(f"{name} is a StackedWeight. Save each expert's, w[e], and stack() them after loading.")
    array = dense(to_host(as_array(name, weight, constant=True)))
    checks.dtype_name(name, array.dtype, _ARRAY_TYPES)
    return {}, {name: array}


def _crc(data: Any) -> int:
    return zlib.crc32(
        data.reshape(-1).view(np.uint8).data if isinstance(data, np.ndarray) else json.dumps(data).encode()
    )


def save_weights(path: PathLike, weights: Mapping[str, Any] | Iterator[tuple[str, Any]]) -> None:
    """Writes a weight file.

    Args:
        path: The file. An earlier one is replaced only on success.
        weights: Each `QuantizedWeight`, `Packed` or plain array under its name. From an iterator of such pairs, only
            one is in memory at a time.
    """
    if not isinstance(weights, Mapping | Iterator):
        raise ArgumentError(f"weights is a {type(weights).__name__}, but must map names to weights.")
    described: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    with replacing(Path(path).expanduser()) as staged, tempfile.TemporaryFile(dir=staged.parent) as spill:
        for name, weight in weights.items() if isinstance(weights, Mapping) else weights:
            if not isinstance(name, str) or name == "__metadata__":
                raise ArgumentError("weights must map names, which are strings other than '__metadata__', to weights.")
            fields, arrays = _parts(name, weight)
            if clash := (arrays.keys() & tensors.keys()) or ({name} & described.keys()):
                raise ArgumentError(f"two weights would both be stored as {clash.pop()!r}. Rename one.")
            described[name] = fields | {"tensors": {key: [a.dtype.name, _crc(a)] for key, a in arrays.items()}}
            for key, array in arrays.items():
                # Not every reader of safetensors knows the one-byte floats.
                array = array.view(np.uint8) if array.itemsize == 1 and array.dtype != np.int8 else array
                tensors[key] = array if isinstance(weights, Mapping) else _spilled(spill, array)
        if not isinstance(weights, Mapping):
            spill.write(b"\0")  # an empty file cannot be mapped
            spill.flush()
            memory = mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ)
            tensors = {key: np.ndarray(shape, dtype, memory, start) for key, (shape, dtype, start) in tensors.items()}
        version = max(map(_version_for, described.values()), default=1)
        metadata = {_KEY: json.dumps({"version": version, "weights": described, "crc32": _crc(described)})}
        try:
            safetensors.numpy.save_file(tensors, staged, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error


def _version_for(fields: dict[str, Any]) -> int:
    return VERSION if "group_size" in fields and fields["dtype"] in FP8 else 2 if "order" in fields else 1


def _spilled(file: IO[bytes], array: np.ndarray) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    start = file.tell()
    file.write(array.reshape(-1).view(np.uint8).data)
    return array.shape, array.dtype, start


def version_of(path: PathLike) -> int:
    return int(_description(Path(path))["version"])


def _description(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "numpy") as file:  # it checks that the header fits the data
        text = (file.metadata() or {}).get(_KEY)
    if text is None:
        raise FormatError(
            f"{path} is a safetensors file, but not one from save_weights(). Run `fractalmm convert` on it."
        )
    found = json.loads(text)
    if found["version"] > VERSION:
        raise FormatError(
            f"{path} has format version {found['version']}, and this release reads up to {VERSION}. Upgrade fractalmm."
        )
    if found["crc32"] != _crc(found["weights"]):
        raise ValueError("its metadata has changed")
    return dict(found)


def load_weights(path: PathLike, verify: bool | Callable[[str], bool] = True) -> dict[str, Any]:
    """The weights in a file by name, read-only and memory-mapped.

    Args:
        path: A file from `save_weights` or `convert`.
        verify: Whether to check the tensors' checksums, which reads the whole file. It may be a function of a name.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            described = _description(path)["weights"]
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            # safetensors' own NumPy reader copies, and does not say where a tensor lies.
            start = 8 + int.from_bytes(memory[:8], "little")
            header, data = json.loads(memory[8:start]), np.frombuffer(memory, np.uint8)[start:]

            def tensor(key: str, dtype: str, crc: int) -> np.ndarray:
                stored = data[slice(*header[key]["data_offsets"])]
                if (verify(key) if callable(verify) else verify) and _crc(stored) != crc:
                    raise ValueError(f"the checksum of {key} does not match")
                return stored.view(checks.dtype_name(key, dtype, (*_ARRAY_TYPES, "uint16"))).reshape(
                    header[key]["shape"]
                )

            return {
                name: _assembled(fields, [tensor(key, *about) for key, about in fields["tensors"].items()])
                for name, fields in described.items()
            }
        except FormatError:
            raise
        except (
            safetensors.SafetensorError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise FormatError(f"{path} is damaged, or not a weight file ({error}). Copy or save it again.") from error


def _assembled(fields: dict[str, Any], arrays: list[np.ndarray]) -> Weight:
    if "layout" not in fields:
        return arrays[0]
    packed = Packed(arrays[0], fields["dtype"], fields["shape"], fields["layout"], fields["transposed"])
    if "group_size" not in fields:
        return packed
    order = arrays.pop() if fields.get("order") else None
    return QuantizedWeight(packed, arrays[1], arrays[2] if len(arrays) > 2 else None, fields["group_size"], order)
