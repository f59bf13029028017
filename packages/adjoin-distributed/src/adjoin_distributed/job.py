"""This process as one rank of a job."""

import functools
import os
import secrets
from typing import Any, NamedTuple

import adjoin as aj
from adjoin import Device, DeviceError, Tensor
from adjoin.core import plugins
from adjoin.core.modes import is_tracing, untraced
from adjoin.core.op import Composite
from adjoin.core.value import download
from adjoin.ops import bounds
from adjoin_distributed import ending
from adjoin_distributed.collectives import header, tag_of
from adjoin_distributed.transports import RankError, Transport, open_transport


class Channel(NamedTuple):
    """How one device's tensors reach the other ranks."""

    transport: Transport
    token: Tensor


class Job(NamedTuple):
    comm: Any
    device: Device
    channels: dict[Device, Channel]


_job: Job | None = None


def current(caller: str) -> Job:
    if _job is None:
        raise RuntimeError(f"{caller}: call adjoin_distributed.init() first")
    return _job


def rank() -> int:
    """This process's number, from 0."""
    return int(current("rank").comm.rank)


def size() -> int:
    """The number of processes."""
    return int(current("size").comm.size)


def init(device: str = "auto", seed: int | None = None) -> Device:
    """Joins the job. Gives this rank's device, which becomes the default. Call it before making any tensor.

    With "cuda", the ranks on a machine take a card each; "auto" is that if there are cards, else "cpu". Ranks
    draw different numbers from one `seed`, and rank 0 those that a single process would.
    """
    global _job
    if _job is not None:
        raise RuntimeError("init: this process has already joined the job")
    world = ending.world()
    from mpi4py import MPI

    if world.size == 1 < ending.launched():  # each process would train alone
        raise RankError(
            f"init: {ending.launched()} processes were started, but MPI sees one. "
            "Use the mpiexec of the MPI that mpi4py loads, or srun --mpi=pmi2 or pmix"
        )
    if world.size > 1:
        ending.guard(_leave, surely=True)
    ending.roll_call(joins=True)
    comm = world.Dup()
    neighbours = comm.Split_type(MPI.COMM_TYPE_SHARED)
    _share_cores(neighbours)
    own = aj.device(_own(device, neighbours.rank, neighbours.size))
    if len(kinds := set(comm.allgather(own.name.partition(":")[0]))) > 1:
        raise DeviceError(f"init: the ranks have different kinds of device: {sorted(kinds)}; name one")
    seed = comm.bcast(secrets.randbits(64) if seed is None else seed)
    channels = {}
    for each in dict.fromkeys([own, *[aj.device("cpu") for name in plugins.installed() if name == "cpu"]]):
        each.rng_stream = comm.rank
        each.seed(seed)
        channels[each] = Channel(open_transport(comm, each), aj.zeros(1, device=each))
    os.environ["ADJOIN_DEVICE"] = own.name
    _job = Job(comm, own, channels)
    return own


def _share_cores(neighbours: Any) -> None:
    """Divides the cores between the ranks that may run on them, unless `$ADJOIN_THREADS` is set."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    sharers = neighbours.allgather(cores).count(cores)
    if "cpu" in plugins.installed():
        from adjoin_cpu.cores import thread_count

        os.environ.setdefault("ADJOIN_THREADS", str(max(1, thread_count() // sharers)))


def _own(name: str, index: int, ranks: int) -> str:
    """The device of the rank that is number `index` of `ranks` on its machine."""
    cards = _cards() if name in ("auto", "cuda") else 0
    if not cards:
        return "cpu" if name == "auto" else name
    if 1 < cards < ranks:
        raise DeviceError(
            f"init: this machine has {ranks} ranks but {cards} cards; start one rank for each card"
        )
    return f"cuda:{index % cards}"  # a launcher may show each rank only its own card


def _cards() -> int:
    """Counted without opening one, which would cost every rank memory on the first."""
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount()) if "cuda" in plugins.installed() else 0
    except (ImportError, RuntimeError):
        return 0


@Composite
def _meeting(token: Tensor, *, transport: Transport, tag: int) -> list[Tensor]:
    return header(transport, token, aj.zeros((), dtype=aj.int64, device=token.device), tag)


def _check(transport: Transport, token: Tensor, tag: int) -> None:
    """Waits for every rank's next header, and raises unless all have this tag."""
    (found,) = _meeting.update([token], transport=transport, tag=tag)
    if download(found._value)[1:].sum():
        raise RankError


@functools.cache
def agree(transport: Transport, device: Device, tag: int) -> None:
    """Raises unless all ranks are at an exchange with this tag, when it is new. Tracing does not defer this.

    A card cannot raise, and would go on to sum buckets that do not match. But ranks that are in step meet a
    new tag together, and in Python, where they can wait. One that meets it alone gets the others' header.
    """
    with untraced():
        _check(transport, aj.zeros(1, device=device), tag)


def meet(caller: str, subject: object = None) -> Job:
    """Waits for all ranks, and raises unless they have come with the same `caller` and `subject`."""
    job = current(caller)
    if is_tracing():
        raise aj.TraceError(f"{caller}: a compiled function cannot call this; call it outside")
    _check(*job.channels[job.device], tag_of(f"{caller} {subject}"))
    bounds.report(job.device)
    return job


def barrier() -> None:
    """Waits until every rank has come here, and its device has done all earlier work."""
    meet("barrier")


def _leave() -> None:
    if _job is None:
        ending.roll_call(joins=False)
    else:
        meet("exit")


ending.guard(_leave)  # from the import on, since a script may fail before it calls init
