"""Ending the whole job when one rank fails or leaves, since the others would wait for it forever."""

import atexit
import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from adjoin_distributed import lookout
from adjoin_distributed.transports import RankError

_OWNER = "ADJOIN_RANK_PROCESS"
"""The id of the process that is the rank. Its children inherit the launcher's variables, but are no ranks."""
_RANKS = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"


def launched() -> int:
    """How many processes the launcher says that it started."""
    return max(
        int(os.environ.get(name, 1)) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    )


def world() -> Any:
    """The communicator of all ranks. The first call starts MPI, and waits for the others to do so."""
    with contextlib.nullcontext() if "mpi4py.MPI" in sys.modules else lookout.watching():
        from mpi4py import MPI
    return MPI.COMM_WORLD


def roll_call(joins: bool) -> None:
    """Every rank's first message: whether it is about to join the job, or to exit without."""
    if len(set(world().allgather(joins))) > 1:
        raise RankError


def guard(leave: Callable[[], None], surely: bool = False) -> None:
    """Has one of several ranks call `leave` at exit, and abort if that or the script raises."""
    process = str(os.getpid())
    if os.environ.get(_OWNER) == process or not (surely or (launched() > 1 and _OWNER not in os.environ)):
        return
    os.environ[_OWNER], usual = process, sys.excepthook

    def on_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if str(os.getpid()) != process:
            usual(kind, error, trace)
            return
        if isinstance(error, RankError):
            time.sleep(0.5)  # the cause may be another rank's, whose message should come first
        _abort(f"failed:\n{''.join(traceback.format_exception(error))}")

    def on_exit() -> None:
        try:
            if str(os.getpid()) == process:
                leave()
        except RankError:
            _abort("has ended while others go on")
        except Exception:
            _abort(f"failed:\n{traceback.format_exc()}")

    sys.excepthook = on_error
    atexit.register(on_exit)


def _abort(message: str) -> NoReturn:
    # The message comes before MPI is started, if it is not yet, since that waits for all ranks.
    given = [os.environ[name] for name in _RANKS if name in os.environ]
    sys.stdout.flush()
    print(f"rank {given[0] if given else world().rank} {message}", file=sys.stderr, flush=True)
    time.sleep(0.1)  # for the launcher to pass the message on
    if sys.platform != "win32":  # launchers also end a job in which a signal has killed a rank
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(3)
    world().Abort(1)
    os._exit(1)
