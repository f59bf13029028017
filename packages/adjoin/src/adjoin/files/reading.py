"""Reading safetensors and NumPy files, one tensor at a time. A file's kind shows in its first bytes."""

import json
import math
import os
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from adjoin.core.device import Device
from adjoin.core.device import device as find_device
from adjoin.core.dtypes import bfloat16, from_numpy
from adjoin.core.tensor import Tensor
from adjoin.files.structure import (
    CHECKSUM_KEY,
    CODES,
    MAX_HEADER,
    METADATA,
    Checksum,
    check_version,
    put_together,
)
from adjoin.ops.host import asarray

_PICKLE = (
    "it is a pickle, such as torch.save writes, and reading one can run any code; if you trust it, "
    "open it with the program that wrote it and save it as safetensors"
)
_REFUSED = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): _PICKLE,
    (b"version https://git-lfs",): "it is a Git LFS pointer, not the data; fetch that with `git lfs pull`",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_ENCRYPTED, _METHODS = 1, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_MAX_COMPRESSION = 1032  # the most that deflate can reach
_DAMAGE: tuple[type[Exception], ...] = ValueError, TypeError, EOFError, RecursionError, OverflowError
_DAMAGE += SafetensorError, zipfile.BadZipFile, zlib.error, NotImplementedError, SyntaxError, TokenError


def load(path: str | os.PathLike[str], device: Device | str | None = None) -> Any:
    """What `aj.save` wrote, with its tensors on `device`. It never unpickles.

    Any other safetensors file, an index of safetensors shards or a `.npz` file gives a dict of tensors, and a
    `.npy` file one tensor. A file that cannot be read as any of these raises `ValueError`.
    """
    file, device = Path(path), find_device(device)
    try:
        return read_file(file, device, shard=False)
    except _DAMAGE as error:
        raise ValueError(f"load: cannot read {file}: {error}") from None


def read_file(path: Path, device: Device, shard: bool) -> Any:
    """Every file is read through this, so `aj.compile` knows which to watch."""
    with path.open("rb") as file:
        start = file.read(32)
    if start[4:9] == b"\0\0\0\0{":  # a length far below 4 GB, then JSON
        return _safetensors(path, device)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        # Mapping it checks the header's shape against the file's size before anything is allocated.
        return _tensor(np.load(path, mmap_mode="r", allow_pickle=False), device)
    if start.startswith(b"PK"):
        return _npz(path, device)
    for signatures, reason in _REFUSED.items():
        if start.startswith(signatures):
            raise ValueError(reason)
    if start and path.suffix.lower() == ".json" and not shard:
        return _shards(path, device)
    raise ValueError(f"it is not safetensors, .npy or .npz; it starts {start!r}" if start else "it is empty")


def _tensor(array: NDArray[Any], device: Device) -> Tensor:
    if array.dtype == bool:  # kernels rely on 0 and 1
        array = array.view(np.uint8) != 0
    elif array.dtype == np.dtype("V2"):  # NumPy's files have no name for bfloat16, and hold its bare bytes
        array = array.view(bfloat16.numpy)
    return asarray(array, dtype=from_numpy(array.dtype), device=device)


def _safetensors(path: Path, device: Device) -> Any:
    try:
        with safe_open(path, framework="np"):  # it maps the whole file, so it must not stay open
            pass
    except MemoryError:
        raise MemoryError(
            f"load: cannot map the {path.stat().st_size:,} bytes of {path}; see `ulimit -v`"
        ) from None
    except SafetensorError as error:
        raise ValueError(f"it is a safetensors file that is cut short or damaged ({error})") from None
    with path.open("rb") as file:
        # The library has checked the header, but does not tell the order of its names. And a save may have
        # replaced the file since, so all must come from this one.
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
        metadata = header.pop(METADATA, None) or {}
        check_version(metadata)
        tensors, checksum = {}, Checksum(metadata)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name!r} is of dtype {entry['dtype']}, which adjoin does not have")
            data = _mapped(file, *[start + offset for offset in entry["data_offsets"]])
            data = data.view(_DTYPES[entry["dtype"]].numpy).reshape(entry["shape"])
            if CHECKSUM_KEY in metadata:
                checksum.add(name, data)
            tensors[name] = _tensor(data, device)
    if metadata.get(CHECKSUM_KEY, str(checksum)) != str(checksum):
        raise ValueError("it has been damaged or changed since it was saved: its checksum does not match")
    return put_together(tensors, metadata)


def _mapped(file: BinaryIO, start: int, end: int) -> NDArray[np.uint8]:
    """A mapping saves a copy. One for each tensor lets its pages go as soon as it has been read."""
    if start == end:
        return np.empty(0, np.uint8)
    return np.memmap(file, np.uint8, "r", start, end - start).view(np.ndarray)


def _check_npy_size(member: IO[bytes], size: int) -> None:
    """NumPy would allocate whatever the header claims."""
    is_first = np.lib.format.read_magic(member) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(member)
    if math.prod(shape) * dtype.itemsize > size and not dtype.hasobject:
        raise ValueError(f"{member.name!r} claims the shape {shape}, but holds only {size:,} bytes")
    member.seek(0)


def _npz(path: Path, device: Device) -> dict[str, Tensor]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is a zip file that is cut short or damaged")
    tensors, limit = {}, _MAX_COMPRESSION * path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not name.endswith(".npy"):
                raise ValueError(
                    _PICKLE if name.endswith(".pkl") else f"it is a zip file with {name!r} in it"
                )
            info = archive.getinfo(name)
            if info.flag_bits & _ENCRYPTED or info.header_offset < 0 or info.compress_type not in _METHODS:
                raise ValueError(
                    f"{name!r} is damaged, encrypted, or packed in a way that NumPy does not use"
                )
            with archive.open(info) as member:
                _check_npy_size(member, min(info.file_size, limit))
                array = np.lib.format.read_array(member, allow_pickle=False)
            try:
                tensors[name.removesuffix(".npy")] = _tensor(array, device)
            except TypeError as error:
                raise ValueError(f"{name!r}: {error}") from None
    return tensors


def _shards(path: Path, device: Device) -> dict[str, Tensor]:
    if path.stat().st_size > MAX_HEADER:
        raise ValueError(f"it is JSON of over {MAX_HEADER:,} bytes, too long for an index of shards")
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict):
        raise ValueError('it is JSON, but has no "weight_map" as an index of shards does')
    shards = {}
    for home in dict.fromkeys(homes.values()):
        try:
            if Path(home).anchor or ".." in Path(home).parts:
                raise ValueError("it must lie in the index's folder, or below")
            shards[home] = read_file(path.parent / home, device, shard=True)
        except _DAMAGE as error:
            raise ValueError(f"shard {home!r}: {error}") from None
    for name, home in homes.items():
        if not isinstance(shards[home], dict) or name not in shards[home]:
            raise ValueError(f"shard {home!r} has no tensor {name!r}")
    return {name: shards[home][name] for name, home in homes.items()}
