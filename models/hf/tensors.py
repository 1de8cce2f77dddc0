"""A folder's safetensors files, single or sharded, one tensor at a time."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.typing import DTypeLike

from jaxprec.errors import InputError
from jaxprec.files import refuse_lfs_pointer
from jaxprec.models.hf.json_files import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16", "F64")


class Entry(NamedTuple):
    """`scales` multiply an FP8 matrix, each a `block` of its rows and columns."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    scales: "Entry | None" = None
    block: tuple[int, int] = (1, 1)

    @property
    def is_readable(self) -> bool:
        return self.scales is not None or self.dtype in _FLOATS

    def read(self, dtype: DTypeLike) -> np.ndarray:
        with np.errstate(over="ignore"):
            x = self._read().astype(dtype)
        if not np.isfinite(x).all():
            raise InputError(
                f"{self.file}: {self.key} holds NaN or infinity, so the model would give no usable "
                "output. Use a checkpoint from before its training diverged."
            )
        return x

    def _read(self) -> np.ndarray:
        if self.scales is not None:
            rows, columns = self.block
            scales = self.scales.read(np.float32).repeat(rows, 0).repeat(columns, 1)
            return self._read_fp8().astype(np.float32) * scales[: self.shape[0], : self.shape[1]]
        if not self.is_readable:
            raise InputError(
                f"{self.file}: {self.key} is {self.dtype}, but only {', '.join(_FLOATS)} and "
                "block-scaled FP8 can be loaded. Use the checkpoint from before it was quantized."
            )
        with safetensors.safe_open(self.file, "numpy") as file:
            return file.get_tensor(self.key)

    def _read_fp8(self) -> np.ndarray:
        # safetensors checked the file, but gives NumPy no FP8.
        with self.file.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, end = header[self.key]["data_offsets"]
            data = np.fromfile(file, np.uint8, end - start, offset=start)
        return data.view(jnp.float8_e4m3fn).reshape(self.shape)


def list_tensors(
    folder: Path, fp8_block: tuple[int, int] | None, usual_name: Callable[[str], str]
) -> dict[str, Entry]:
    """Reads the files' headers only."""
    entries: dict[str, Entry] = {}
    for file_name in [SINGLE] if (folder / SINGLE).exists() else shard_names(folder):
        try:
            with (path := folder / file_name).open("rb") as raw:
                refuse_lfs_pointer(raw.read(64), path)
            with safetensors.safe_open(path, "numpy") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                found = [
                    Entry(path, k, tuple(p.get_shape()), p.get_dtype()) for k, p in slices.items()
                ]
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is missing, cut off or not safetensors ({error}). Download it again."
            ) from None
        for entry in found:
            if (name := usual_name(entry.key)) in entries:
                raise InputError(f"The tensor {name} is in both {entries[name].file} and {path}.")
            entries[name] = entry
    return entries if fp8_block is None else _with_scales(entries, fp8_block)


def _with_scales(entries: dict[str, Entry], block: tuple[int, int]) -> dict[str, Entry]:
    for name in [name for name, entry in entries.items() if entry.dtype == "F8_E4M3"]:
        entry, scales = entries[name], entries.pop(f"{name}_scale_inv", None)
        blocks = tuple(-(-size // side) for size, side in zip(entry.shape, block, strict=False))
        if scales is None or len(entry.shape) != 2 or scales.shape != blocks:
            raise InputError(
                f"{entry.file}: the FP8 matrix {name} needs {name}_scale_inv, of shape {blocks}."
            )
        entries[name] = entry._replace(scales=scales, block=block)
    return entries


def shard_names(folder: Path) -> list[str]:
    # The largest index in use is some tens of megabytes.
    weight_map = read_json(folder / INDEX, 256 << 20).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{folder / INDEX} has no weight_map. Download it again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or name in ("", "..") or "\0" in name:
            raise InputError(f"{folder / INDEX} names {name!r}, but may name only files beside it.")
    return names


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int
) -> None:
    """Holds one shard in memory at a time."""
    shard_of: dict[str, int] = {}
    held: dict[str, np.ndarray] = {}
    count = total = 0

    def flush() -> int:
        # transformers reads only files that say they are PyTorch's.
        safetensors.numpy.save_file(held, folder / f"{count}.part", {"format": "pt"})
        held.clear()
        return count + 1

    for name, tensor in tensors:
        if held and sum(x.nbytes for x in held.values()) + tensor.nbytes > shard_bytes:
            count = flush()
        held[name], shard_of[name] = np.ascontiguousarray(tensor), count
        total += tensor.nbytes
    count = flush()

    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for n, file in enumerate(files if count > 1 else [SINGLE]):
        # safetensors writes through a private temporary file, whatever the umask.
        (folder / file).touch()
        shutil.copymode(folder / file, folder / f"{n}.part")
        (folder / f"{n}.part").replace(folder / file)
    if count > 1:
        weight_map = {name: files[n] for name, n in shard_of.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
