"""Finds the linear layers in a safetensors checkpoint."""

import re
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401  # it teaches NumPy, and so safetensors, about bfloat16
import numpy as np
import safetensors

from .errors import ArgumentError

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")


def safetensors_files(source: str) -> list[Path]:
    """The files of `source`: one file, a folder of them, or the name of a model on Hugging Face."""
    path = Path(source).expanduser()
    if not path.exists():
        if source.endswith(".safetensors") or not _HUB_NAME.fullmatch(source):
            raise ArgumentError(
                f"{source} does not exist. Pass a safetensors file, a folder, or a name like org/model."
            )
        path = _download(source)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise ArgumentError(f"{source} has no .safetensors file. Convert the model to safetensors first.")
    return files


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ArgumentError(f"{name} is not a path, and downloading it needs huggingface_hub. Install that.") from error
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns="*.safetensors", ignore_patterns="*/*"))
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"{name} is not a path, and could not be fetched from Hugging Face: {reason}") from error


def one_matrix_of_each_shape(source: str) -> Iterator[tuple[str, np.ndarray]]:
    """The name and values of the first floating-point matrix of each shape, as stored: (n, k) for a linear layer."""
    seen = set()
    for path in safetensors_files(source):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  # it is not a mapping
                    stored = file.get_slice(name)
                    shape = tuple(stored.get_shape())
                    if (
                        len(shape) == 2
                        and all(shape)
                        and shape not in seen
                        and stored.get_dtype() in ("F32", "F16", "BF16")
                    ):
                        seen.add(shape)
                        yield name, file.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise ArgumentError(f"{path} is not a whole safetensors file ({error}). Fetch it again.") from error
    if not seen:
        raise ArgumentError(f"{source} holds no float32, float16 or bfloat16 matrix. Pass an unquantised checkpoint.")
