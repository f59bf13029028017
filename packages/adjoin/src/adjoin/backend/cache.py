"""Compiled kernels on disk. A bad cache costs time, never correctness."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_SIZE = hashlib.sha256().digest_size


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
        return Path(os.environ.get("ADJOIN_CACHE") or platformdirs.user_cache_dir("adjoin"))

    def get(self, source: str) -> bytes | None:
        """The code stored for `source`, if it is there and whole."""
        path = self._path(source)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        digest, code = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
        return code if digest == _seal(path, code) else None

    def put(self, source: str, code: bytes) -> None:
        """Stores `code` atomically, or not at all where the folder is read-only or full."""
        path = self._path(source)
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(dir=self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_seal(path, code) + code)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)

    def _path(self, source: str) -> Path:
        return self.folder / hashlib.sha256(f"{self.context}\0{source}".encode()).hexdigest()


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
