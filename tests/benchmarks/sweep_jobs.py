"""The sweep's jobs: the same work as a call of adjoin and as a call of PyTorch."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import sweep_ops
import torch

import adjoin as aj
from adjoin import nn, optim
from adjoin.data import DataLoader
from adjoin.testing.samples import Case, Data, numbers
from adjoin.testing.table import ROWS


class Job(NamedTuple):
    """`ours` and `theirs` take no arguments."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    compiled: Callable[[], Any] | None = None
    comparable: bool = True
    """Whether the two give equal values."""


def listed(results):
    if isinstance(results, list | tuple):
        return [leaf for result in results for leaf in listed(result)]
    return [] if results is None else [results]


def first(results):
    return results[0] if isinstance(results, tuple) else results


def tensors(array, device):
    """`array` in adjoin and in PyTorch, with its axes in the same order in memory."""
    order = np.argsort([-stride for stride in array.strides], kind="stable").tolist()
    dense, back = array.transpose(order), np.argsort(order).tolist()
    ours = aj.asarray(dense, device=device)
    theirs = torch.tensor(dense.astype(ours.dtype.wide.numpy), dtype=getattr(torch, str(ours.dtype)))
    return ours.permute(back).copy(), theirs.to(device).permute(back)


def passes(ours, theirs, our_leaves, their_leaves, device, compiles=True, comparable=True):
    """The job that calls `ours` or `theirs`, and then the one that also finds the leaves' gradients."""

    def job(ours, theirs):
        return Job(ours, theirs, aj.compile(ours) if compiles else None, comparable)

    yield "forward", job(ours, theirs)
    for leaf in *our_leaves, *their_leaves:
        leaf.requires_grad = True
    result, peer = first(ours()), first(theirs())
    if our_leaves and result.requires_grad and peer.requires_grad:
        array = np.random.default_rng(0).uniform(size=result.shape).astype(result.dtype.numpy)
        if peer.ndim == 4 and peer.stride(1) == 1:
            array = np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
        g, their_g = tensors(array, device)

        def our_step():
            y = first(ours())
            return y.detach(), *y.backward(g).values()

        def their_step():
            return torch.autograd.grad(first(theirs()), their_leaves, their_g, allow_unused=True)

        yield "backward", job(our_step, their_step)._replace(comparable=False)


def op_jobs(row, sample, device):
    dtype = next(dtype for dtype in (*sample.dtypes, aj.float32, aj.int32, aj.bool) if dtype in row.dtypes)
    pairs = [tensors(array, device) for array in Case(row, sample, dtype, 0, True).arrays()]

    def arguments(side):
        remaining = iter(pairs)

        def filled(value):
            if isinstance(value, list | tuple):
                return type(value)(map(filled, value))
            if isinstance(value, Data):
                return next(remaining)[side]
            return getattr(torch, str(value)) if side and isinstance(value, type(dtype)) else value

        return filled(sample.args)

    kwargs = sample.kwargs | ({"device": device} if row.name in sweep_ops.CREATING else {})
    their_kwargs = {"dim" if name == "axis" else name: value for name, value in kwargs.items()}
    floats = [pair for pair in pairs if row.order and pair[0].dtype.is_float]
    return passes(
        functools.partial(row.function, *arguments(0), **kwargs),
        functools.partial(sweep_ops.peer(row.name), *arguments(1), **their_kwargs),
        [ours for ours, _ in floats],
        [theirs for _, theirs in floats],
        device,
        compiles=sample.compiles and not row.name.startswith(("unique", "asarray")),
        comparable=row.name not in sweep_ops.RANDOM | sweep_ops.UNDEFINED,
    )


def layers(size):
    """The layers that are more than a call of one op: arguments to build each, and its inputs."""
    m, _, b, c, s = size
    steps, rows, last = numbers(s, b, 4 * c), numbers(4 * b, 4 * c), (0, 2, 3, 1)
    block = 4 * c, 4, 16 * c, 0.0
    return {
        **{name: ((4 * c, 4 * c), [steps]) for name in ("LSTM", "GRU", "RNN")},
        "LSTM batch 1": ((4 * c, 4 * c), [numbers(s, 1, 4 * c)]),
        **{name: ((4 * c, m), [rows]) for name in ("LSTMCell", "GRUCell", "RNNCell", "Linear")},
        "MultiheadAttention": ((4 * c, 4), [steps] * 3),
        "TransformerEncoderLayer": (block, [steps]),
        "TransformerEncoderLayer batch 1": (block, [numbers(s, 1, 4 * c)]),
        "TransformerDecoderLayer": (block, [steps] * 2),
        "BatchNorm1d": ((4 * c,), [numbers(4 * m, 4 * c)]),
        "BatchNorm2d": ((c,), [sweep_ops.laid_out(numbers(b, c, s, s), *last)]),
    }


def layer_jobs(kind, arguments, inputs, device):
    ours, theirs = (
        getattr(nn, kind)(*arguments, device=device),
        getattr(torch.nn, kind)(*arguments).to(device),
    )
    theirs.load_state_dict({key: torch.tensor(value.numpy()) for key, value in ours.state_dict().items()})
    leaves = [[*module.parameters()] for module in (ours, theirs)]
    for leaf in listed(leaves):
        leaf.requires_grad = False
    rng = np.random.default_rng(0)
    x, their_x = zip(*(tensors(data.make(rng, aj.float32).astype("f4"), device) for data in inputs))
    return passes(functools.partial(ours, *x), functools.partial(theirs, *their_x), *leaves, device)


def optimizer_jobs(kind, size, device):
    arrays = [np.ones((size.rows, size.columns // 8), "f4")] * 8
    ours = [nn.Parameter(aj.asarray(array, device=device)) for array in arrays]
    theirs = [torch.nn.Parameter(torch.tensor(array, device=device)) for array in arrays]
    grads = sum(p.sum() * p.sum() for p in ours).backward()
    sum(p.sum() * p.sum() for p in theirs).backward()
    step = functools.partial(getattr(optim, kind)(ours, lr=1e-3).step, grads)
    peer = getattr(torch.optim, kind)(theirs, lr=1e-3, **({} if kind == "RMSprop" else {"fused": True}))
    yield "forward", Job(step, peer.step, aj.compile(step), comparable=False)


def transfer_jobs(kind, size, device, folder):
    array = np.random.default_rng(0).standard_normal(size[:2], "f4")
    (x, their_x), labels = tensors(array, device), np.arange(size.rows)
    state, their_state = ({f"w{i}": each + i for i in range(4)} for each in (x, their_x))
    path, their_path = Path(folder, "ours.safetensors"), Path(folder, "theirs.safetensors")
    aj.save(path, state)
    safetensors.torch.save_file(their_state, their_path)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(array), torch.from_numpy(labels))
    their_loader = torch.utils.data.DataLoader(dataset, size.channels, shuffle=True)
    with aj.device(device):
        loader = DataLoader((array, labels), size.channels, shuffle=True)

    def their_save():  # as safely as aj.save: on the disk before it returns
        safetensors.torch.save_file(their_state, their_path)
        with their_path.open("rb+") as file:
            os.fsync(file.fileno())

    def their_load():  # the file is only mapped until it is copied
        return [x.to(device, copy=True) for x in safetensors.torch.load_file(their_path).values()]

    ours, theirs = {
        "to host": (x.numpy, lambda: their_x.to("cpu", copy=True).numpy()),
        "save": (lambda: aj.save(path, state), their_save),
        "load": (lambda: aj.load(path, device=device), their_load),
        "DataLoader": (lambda: [*loader], lambda: [[x.to(device) for x in batch] for batch in their_loader]),
    }[kind]
    yield "forward", Job(ours, theirs, comparable=False)


def changing_jobs(kind, size, device):
    """Eager calls with a Python number that is new each time, or for positions, seldom the same."""
    pair = tensors(np.ones(size[:2], "f4"), device)
    stores, rows = tensors(np.ones((20_000, size.channels), "f4"), device), itertools.cycle(range(20_000))
    counter = itertools.count(1)

    def call(side):
        if kind == "number":
            return pair[side] * (next(counter) + 0.5)
        if kind == "row to read":
            return stores[side][next(rows)]
        if kind == "row to write":
            return stores[side].__setitem__(next(rows), 2.0)
        return (aj, torch)[side].ones(size.rows * size.columns + next(counter), device=device).sum()

    for _ in range(64):
        call(0)
    yield "forward", Job(functools.partial(call, 0), functools.partial(call, 1), comparable=False)


def catalogue(size, device, folder):
    """For each name, a function that makes its jobs."""
    found, variants = {}, sweep_ops.variants(size)
    for row in ROWS:
        if row.name not in sweep_ops.AS_LAYERS:
            for name, sample in variants.get(
                row.name, {"": sweep_ops.enlarged(row.samples[0], size)}
            ).items():
                found[f"{row.name} {name}".strip()] = functools.partial(op_jobs, row, sample, device)
    for name, (arguments, inputs) in layers(size).items():
        found[name] = functools.partial(layer_jobs, name.split()[0], arguments, inputs, device)
    for name in "SGD", "AdamW", "RMSprop":
        found[name] = functools.partial(optimizer_jobs, name, size, device)
    for name in "to host", "save", "load", "DataLoader":
        found[name] = functools.partial(transfer_jobs, name, size, device, folder)
    for name in "number", "row to read", "row to write", "shape":
        found[f"new {name}"] = functools.partial(changing_jobs, name, size, device)
    return found
