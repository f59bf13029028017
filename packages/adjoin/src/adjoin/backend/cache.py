"""Compiled kernels on disk. A bad cache costs time, never correctness."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_SIZE = hashlib.sha256().digest_size
_BLOCK = 4096
LIMIT = 1 << 30
"""The bytes that one backend's entries may take."""


class DiskCache:
    """One backend's entries, under `$ADJOIN_CACHE` or else the user's cache folder.

    `context` is all that shapes the code besides its source: the target, the compiler's version, flags.
    """

    def __init__(self, backend: str, context: str) -> None:
        self.folder = self.root() / backend
        self.context = context

    @staticmethod
    def root() -> Path:
        """The folder that holds those of all backends."""
        return Path(os.environ.get("ADJOIN_CACHE") or platformdirs.user_cache_dir("adjoin")).expanduser()

    def get(self, source: str) -> bytes | None:
        """The code stored for `source`, if it is there, whole, and no other user can have written it."""
        path = self._path(source)
        try:
            with path.open("rb") as file:
                entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        digest, code = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
        if digest != _seal(path, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # entries that are in use are the last to go
        return code

    def put(self, source: str, code: bytes) -> None:
        """Stores `code` atomically, or not at all where the folder is read-only or full."""
        path = self._path(source)
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(prefix=path.name, dir=self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_seal(path, code) + code)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
            # The hash serves as a die: some 64 times for each LIMIT written, however short each process is.
            if int(path.name[:8], 16) / 16**8 < 64 * max(len(code), _BLOCK) / LIMIT:
                self._trim()

    def _trim(self) -> None:
        """Deletes the entries that were used longest ago, and leaves a quarter of the limit free."""
        entries, room = [], LIMIT * 3 // 4
        for path in self.folder.glob("[0-9a-f]" * 64 + "*"):
            with contextlib.suppress(OSError):  # another process may be at it too
                entries.append((path.stat(), path))
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            room -= max(status.st_size, _BLOCK)
            if room < 0:
                path.unlink(missing_ok=True)

    def _path(self, source: str) -> Path:
        return self.folder / hashlib.sha256(f"{self.context}\0{source}".encode()).hexdigest()


def _is_private(status: os.stat_result) -> bool:
    """Windows has no such owners and modes, and its cache folder is private anyway."""
    return os.name != "posix" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
