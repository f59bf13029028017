"""What keeps the ranks' copies of a run alike: the parameters, the order of the data, and checkpoints."""

import itertools
import os
from typing import Any, TypeVar

import numpy as np

import adjoin as aj
from adjoin import Tensor
from adjoin_distributed.job import meet

T = TypeVar("T")

_numbers = itertools.count()


def broadcast(model: T) -> T:
    """Gives every rank the values of rank 0, in place, for a module or a list of tensors. Returns `model`."""
    given: Any = model
    if hasattr(given, "parameters"):
        given = *given.parameters(), *given.buffers()
    tensors = [given] if isinstance(given, Tensor) else list(given)
    if not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError("broadcast: expected a module, a tensor or a list of tensors")
    comm = meet("broadcast", [(x.shape, x.dtype) for x in tensors]).comm
    for x in tensors:
        data = np.empty(x.shape, x.dtype.numpy) if comm.rank else np.array(x.numpy(), order="C")
        comm.Bcast(data.reshape(-1).view(np.uint8))
        with aj.no_grad():  # on rank 0 too, so that all lay it out alike and then round alike
            x[...] = aj.asarray(data, device=x.device)
        vars(x).setdefault("_replica", next(_numbers))
    return model


def number_of(caller: str, parameter: Tensor) -> int:
    """What a parameter is called on every rank."""
    if (number := getattr(parameter, "_replica", None)) is None:
        raise RuntimeError(
            f"{caller}: a tensor {parameter.shape} has a gradient but may differ between the ranks; "
            "call adjoin_distributed.broadcast(model) first, or backward(wrt=model.parameters())"
        )
    return int(number)


def shard(loader: T) -> T:
    """Makes a `DataLoader` give this rank's share of each batch, in the order of rank 0. Returns `loader`.

    `batch_size` stays that of all ranks together, so a run is the same on any number of them.
    """
    own: Any = loader
    if not hasattr(own, "shard"):
        raise TypeError(f"shard: expected an adjoin.data.DataLoader, not {type(loader).__name__}")
    comm = meet("shard", (own.state_dict() | {"seed": 0}, own.shuffle)).comm
    if own.batch_size < comm.size:
        raise ValueError(
            f"shard: a batch of {own.batch_size} is too small to share between {comm.size} ranks"
        )
    own.seed, own.shard = comm.bcast(own.seed), (comm.rank, comm.size)
    return loader


def save(path: str | os.PathLike[str], nest: Any) -> None:
    """`aj.save` on rank 0. When it returns, on any rank, the file is whole."""
    if meet("save").comm.rank == 0:
        aj.save(path, nest)
    meet("saved")
