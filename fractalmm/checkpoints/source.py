"""A safetensors checkpoint and its configuration, read a tensor at a time."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..errors import ArgumentError, FormatError
from ..formats.files import PathLike
from ..formats.table import E8M0, FLOATS
from .configs import QUANTIZATION_KEYS, nested

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where older checkpoints describe their quantisation, and whose it then is."""
CONFIGS = ("config.json", "generation_config.json")
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": E8M0,
}


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ArgumentError(f"{name} is not a path, and downloading it needs huggingface_hub. Install that.") from error
    try:
        wanted = ["*.safetensors", _INDEX, *CONFIGS, *_QUANTIZER_FILES]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"{name} is not a path, and could not be fetched from Hugging Face: {reason}") from error


class Checkpoint:
    """`source` is one file, a folder of them, or the name of a model on Hugging Face."""

    def __init__(self, source: PathLike) -> None:
        path = Path(source).expanduser()
        if not path.exists():
            if str(source).endswith(".safetensors") or not _HUB_NAME.fullmatch(str(source)):
                raise ArgumentError(
                    f"{source} does not exist. Pass a safetensors file, a folder, or a name like org/model."
                )
            path = _download(str(source))
        self.folder = path if path.is_dir() else path.parent
        self.files = self._shards() if path.is_dir() else [path]
        if not self.files:
            raise ArgumentError(f"{source} has no .safetensors file. Convert the model to safetensors first.")
        self._places: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for file in self.files:
            self._index(file)
        self.names = sorted(self._places)

    def _shards(self) -> list[Path]:
        shards = self.settings(_INDEX).get("weight_map")
        if shards is None:
            return sorted(path for path in self.folder.glob("*.safetensors") if not path.name.startswith("."))
        if not isinstance(shards, dict) or any(not isinstance(n, str) or "/" in n for n in shards.values()):
            raise FormatError(f"{self.folder / _INDEX} must map each tensor to a file beside it. Fetch it again.")
        if _WHOLE not in shards.values() and (self.folder / _WHOLE).exists():
            return [self.folder / _WHOLE]  # as in transformers, which leaves an earlier save's index behind
        return [self.folder / name for name in sorted(set(shards.values()))]

    def _index(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # it checks the header against the data
                start = 8 + int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(start - 8))
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise FormatError(f"{path} is not a whole safetensors file ({error}). Fetch it again.") from error
        if "fractalmm" in (header.pop("__metadata__", None) or {}):
            raise FormatError(f"{path} is a weight file of ours already. Move it away from the checkpoint.")
        for name, about in header.items():
            if name in self._places:
                raise FormatError(f"{name} is in both {self._places[name][0]} and {path}. Pass just one of them.")
            self._places[name] = path, start, about

    def settings(self, file: str) -> dict[str, Any]:
        """A JSON file beside the tensors. It is empty if there is none."""
        path = self.folder / file
        try:
            found = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not valid JSON ({error}). Fix it, or fetch it again.") from error
        if not isinstance(found, dict):
            raise FormatError(f"{path} holds a {type(found).__name__}, but must hold an object. Fetch it again.")
        return found

    def quantization(self) -> dict[str, Any]:
        """How it was quantised. It is empty if it was not."""
        found = [part[key] for part in nested(self.settings(CONFIGS[0])) for key in QUANTIZATION_KEYS if part.get(key)]
        own = found[0] if found else {}
        if any(other != own for other in found[1:]):
            raise FormatError(f"{CONFIGS[0]} has several quantization_configs, which differ. Leave the right one.")
        if not isinstance(own, dict):
            raise FormatError(f"quantization_config is {own!r}, but must be an object. Fetch {CONFIGS[0]} again.")
        for file, method in _QUANTIZER_FILES.items():
            if (older := self.settings(file)) and own.get("quant_method", method) == method:
                return {"quant_method": method} | older | own
        return own

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def _place(self, name: str) -> tuple[Path, int, dict[str, Any]]:
        if name not in self:
            raise FormatError(f"the checkpoint lacks {name}. Is a shard missing?")
        return self._places[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._place(name)[2]["shape"])

    def dtype(self, name: str) -> str:
        stored = self._place(name)[2]["dtype"]
        return _DTYPES.get(stored, stored)

    def dense_matrices(self) -> list[str]:
        def dense(name: str) -> bool:
            return len(self.shape(name)) == 2 and all(self.shape(name)) and self.dtype(name) in FLOATS

        return list(filter(dense, self.names))

    def __getitem__(self, name: str) -> np.ndarray:
        """It is mapped on its own, so its memory goes when it does. safetensors' NumPy reader lacks FP8."""
        (path, start, about), shape = self._place(name), self.shape(name)
        if about["dtype"] not in _DTYPES:
            raise FormatError(f"{name} is {about['dtype']}, which is not supported.")
        first, last = about["data_offsets"]
        stored = np.memmap(path, np.uint8, "r", start + first, last - first) if last > first else np.empty(0, np.uint8)
        return np.asarray(stored).view(self.dtype(name)).reshape(shape)
