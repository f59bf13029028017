"""Writing a safetensors file, whole or not at all."""

import contextlib
import json
import os
import platform
import re
import shutil
import stat
import sys
import time
import zlib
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

if sys.platform != "win32":
    import fcntl

_DRAFT = re.compile(r"\..+\.([0-9a-f]{8})-[0-9a-f]{12}\.partial", re.DOTALL)
_ABANDONED_AFTER = 600
"""Seconds without a write."""
_sweeps_to_skip: dict[Path, int] = {}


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
    machine = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
    draft = target.with_name(f".{target.name:.40}.{machine}-{os.urandom(6).hex()}.partial")
    with contextlib.suppress(OSError):
        _sweep(target.parent, machine)
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):  # not every file system has locks
                _lock(file, writing=True)
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # it renames no open file; elsewhere the lock must last
                file.close()
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the draft's name
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _lock(file: BinaryIO, writing: bool) -> None:
    """A lock that ends with the process. One that only looks raises BlockingIOError if a writer has it."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX if writing else fcntl.LOCK_SH | fcntl.LOCK_NB)
    else:
        raise OSError("no locks")


def _sweep(folder: Path, machine: str) -> None:
    """Deletes the drafts of saves that were killed, under whatever name."""
    if skips := _sweeps_to_skip.pop(folder, 0):
        _sweeps_to_skip[folder] = skips - 1
        return
    names = os.listdir(folder)
    if len(names) >= 1000:  # or filling a folder with files would take quadratic time
        _sweeps_to_skip[folder] = len(names) // 1000
    for match in filter(None, map(_DRAFT.fullmatch, names)):
        with contextlib.suppress(OSError):
            if _is_abandoned(draft := folder / match[0], is_local=match[1] == machine):
                draft.unlink()


def _is_abandoned(draft: Path, is_local: bool) -> bool:
    """A free lock proves it, but not for an empty draft or another machine's: its lock may not show."""
    status = draft.lstat()
    is_old = time.time() - status.st_mtime > _ABANDONED_AFTER
    if not stat.S_ISREG(status.st_mode) or not (is_old or (is_local and status.st_size)):
        return False
    with draft.open("rb") as file:
        try:
            _lock(file, writing=False)
        except OSError as error:
            return is_old and not isinstance(error, BlockingIOError)
    return True
