"""Writing a safetensors file, whole or not at all."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from adjoin.core import dtypes
from adjoin.core.dtypes import DType
from adjoin.core.graph import TraceError
from adjoin.core.modes import is_tracing
from adjoin.core.tensor import Tensor
from adjoin.files.structure import CHECKSUM_KEY, CODES, MAX_HEADER, METADATA, Array, Checksum, take_apart


def save(path: str | os.PathLike[str], nest: Any) -> None:
    """Writes tensors and JSON values, in any nest of dicts, lists and tuples, to a safetensors file.

    A flat dict of tensors gives a plain file for any other reader. If saving fails or the process is killed,
    the file that was at `path` stays as it was.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: write aj.save(path, nest); the path comes first, not a {type(path).__name__}")
    if is_tracing():
        raise TraceError("a compiled function cannot save a file; save after the call")
    arrays, metadata = take_apart(nest)
    # The widest elements go first, so that every tensor is aligned for readers that map the file.
    order = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)
    header, checksum = _header(arrays, order, metadata), Checksum(metadata)
    # The library's writer wants all tensors on the host at once; this holds one at a time.
    with _replacing(Path(path)) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in order:
            data = np.asarray(arrays[name], _dtype(name, arrays[name]).numpy, order="C")
            file.write(data.reshape(-1).view(np.uint8).data)
            checksum.add(name, data)
            del data
        file.seek(8)
        file.write(_header(arrays, order, metadata | {CHECKSUM_KEY: str(checksum)}))


def _header(arrays: Mapping[str, Array], order: list[str], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {METADATA: metadata} | dict.fromkeys(arrays)
    end = 0
    for name in order:
        array, dtype = arrays[name], _dtype(name, arrays[name])
        start, end = end, end + array.size * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": array.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    if len(header) > MAX_HEADER:
        raise ValueError(
            f"save: names and Python values take {len(header):,} bytes, and a file holds {MAX_HEADER:,}; "
            "keep long lists of numbers as tensors"
        )
    return header + b" " * (-len(header) % 8)


def _dtype(name: str, array: Array) -> DType:
    try:
        return array.dtype if isinstance(array, Tensor) else dtypes.from_numpy(array.dtype)
    except TypeError as error:
        raise TypeError(f"save: {name}: {error}") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once all of it is on the disk."""
    target = path.resolve()  # a link keeps pointing at the file
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"save: cannot write {path}: it is a folder or a device, not a file")
    draft = target.with_name(f".{target.name:.40}.{os.urandom(6).hex()}.partial")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the draft's name
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
