"""Noticing a rank that has ended before it started MPI. MPICH's launcher lets the others wait for it forever.

Starting MPI holds Python's lock, so this file looks out as a process of its own until that is done.
"""

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path


def _launcher() -> int | None:
    """The process that started this machine's ranks, if it is MPICH's and Linux can list them."""
    if sys.platform != "linux" or "MPI_LOCALNRANKS" not in os.environ:
        return None
    try:
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as line:
            process: int = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        _running(process)
    except (KeyError, OSError):
        return None
    return process


def _running(launcher: int) -> int:
    count = 0
    for child in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():
        with contextlib.suppress(OSError):
            count += Path(f"/proc/{child}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    return count


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """A block that waits for all ranks. If one on this machine has ended, this process is killed."""
    if (launcher := _launcher()) is None:
        yield
        return
    command = [sys.executable, "-I", "-S", __file__, str(launcher), str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:
            yield
        finally:
            process.kill()


def _watch(launcher: int, rank: int) -> None:
    misses = 0
    while not select.select([sys.stdin], [], [], 0.25)[0]:  # it closes if the rank dies
        misses = misses + 1 if _running(launcher) < int(os.environ["MPI_LOCALNRANKS"]) else 0
        if misses == 8:  # the launcher may have been still starting them
            print(
                f"rank {os.environ['PMI_RANK']} gives up: another has ended without joining", file=sys.stderr
            )
            time.sleep(0.1)  # for the launcher to pass the message on
            os.kill(rank, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
