"""What each rank of a test runs: `worker.py DEVICE FOLDER SCENARIO`. It leaves its findings in the folder."""

import contextlib
import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np

import adjoin as aj
from adjoin import nn, optim
from adjoin.data import DataLoader
from adjoin.nn import functional as F

SAMPLES = 21
"""In batches of 10, which 4 ranks share unevenly. The last has a sample for one rank alone."""


class Run:
    """Training in one process, or with `dist`, in many."""

    def __init__(self, dist=None, compiled=True):
        rng = np.random.default_rng(0)
        data = rng.integers(0, 9, (SAMPLES, 3)), rng.integers(0, 4, SAMPLES), np.arange(SAMPLES)
        self.loader = DataLoader(data, 10, shuffle=True)
        self.model = nn.Sequential(
            nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 4)
        )
        self.opt = optim.AdamW(self.model.parameters(), lr=0.01)
        self.parts = {"model": self.model, "opt": self.opt, "loader": self.loader}
        if dist:
            dist.broadcast(self.model)
            dist.shard(self.loader)
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        model, opt = self.model, self.opt

        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            grads = loss.backward()
            if dist:
                grads, loss = dist.average((grads, loss), len(x), bucket_bytes=128)
            return loss, opt.step(grads, max_norm=0.5)

        self.step = aj.compile(step) if compiled else step

    def train(self, steps):
        found = {"seen": [], "losses": []}
        for x, y, numbers in itertools.islice(self.batches, steps):
            found["losses"].append([value.item() for value in self.step(x, y)])
            found["seen"].append(numbers.tolist())
        return found | {"model": self.model.state_dict()}


def training(dist, dev, folder):
    run = Run(dist)
    found = {"first": run.train(4)}
    states = {name: part.state_dict() for name, part in run.parts.items()}
    dist.save(folder / f"checkpoint-{dist.size()}", states | {"rng": dev.rng_state()})
    found["mask"] = F.dropout(aj.ones(64))
    found["rest"], found["traces"] = run.train(3), run.step.traces
    for path in folder.glob("checkpoint-4"):
        resumed, saved = Run(dist, compiled=False), aj.load(path)
        for name, part in resumed.parts.items():
            part.load_state_dict(saved[name])
        dev.set_rng_state(saved["rng"])
        found["resumed mask"], found["resumed"] = F.dropout(aj.ones(64)), resumed.train(3)

    own = aj.full((2, 3), dist.rank())
    found["total"] = dist.total(
        {"count": own.T, "flag": own[0, 0] > 0, "half": [own.astype(aj.bfloat16), None]}
    )
    found["weighted"] = dist.average(own[0, 0], own[0, 0])
    found["overlap"] = steps_before_each_collective(dist, dev)
    return found


def steps_before_each_collective(dist, dev):
    """How many of a compiled step's kernels each all-reduce must wait for, and how many there are."""
    model = dist.broadcast(nn.Sequential(*[nn.Linear(16, 16) for _ in range(3)]))
    link, programs = dev.backend.link, []
    dev.backend.link = lambda program, fixed: programs.append(program) or link(program, fixed)
    aj.compile(lambda x: dist.average(model(x).sum().backward(), len(x), bucket_bytes=1050))(
        aj.ones((32, 16))
    )
    del dev.backend.link
    (steps,) = [program.steps for program in programs if not program.generic]
    earlier = []
    for step in steps:
        earlier.append({*step.after}.union(*[earlier[i] for i in step.after]))
    collectives = [i for i, step in enumerate(steps) if step.label == "all_reduce"]
    products = {i for i, step in enumerate(steps) if "matmul" in step.label}
    return {
        "collectives": [len(earlier[i] & {*collectives}) for i in collectives],
        "products": [len(earlier[i] & products) for i in collectives],
    }


def failing(dist, how):
    """The last rank fails in the second step."""
    run, is_last = Run(dist, compiled=False), dist.rank() == dist.size() - 1
    x, y, _ = next(iter(run.loader))
    run.step(x, y)
    if how == "index":
        before = [p.tolist() for p in run.model.parameters()]
        run.step(x + 100 * is_last, y)
        try:
            before[0] = run.model[0].weight.tolist()
        except IndexError as error:
            return {"error": str(error), "kept": [p.tolist() for p in run.model.parameters()] == before}
    if is_last and how == "raise":
        raise ValueError("a sample is corrupt")
    if is_last and how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_last and how == "exit":
        sys.exit("no space is left")
    if how == "freeze":  # each another of two parameters of one shape
        twins = dist.broadcast([nn.Parameter(aj.ones(2)) for _ in range(2)])
        dist.average(twins[is_last].sum().backward(), 1)
    run.step(x, y)


def diverging(dist, folder):
    """Ranks get gradients for different parameters, over a transport that cannot raise, as NCCL cannot."""
    usual = dist.transports.Mpi.all_reduce

    def silent(*args):
        def call(*buffers):
            with contextlib.suppress(dist.RankError):
                usual(*args)(*buffers)

        return call

    dist.transports.Mpi.all_reduce = silent
    parameters = dist.broadcast([nn.Parameter(aj.ones(size)) for size in (2, 2, 50)])
    opt = optim.SGD(parameters, lr=1.0)
    step = aj.compile(lambda i: opt.step(dist.average(parameters[i].sum().backward(), 1)))
    for i in 0, 1, dist.rank():  # at last each replays a trace of its own
        step(i)
    try:
        parameters[0].tolist()
    except dist.RankError:
        aj.save(folder / f"kept-{dist.rank()}", parameters[:2])
    dist.barrier()
    step(2 * dist.rank())  # one alone comes to gradients that are new, and of another size
    parameters[0].tolist()


def main(device, folder, scenario):
    if scenario == "absent" and os.environ["PMI_RANK"] == "1":
        raise ImportError("a package is missing")
    import adjoin_distributed as dist

    if scenario == "early" and os.environ["PMI_RANK"] == "1":
        sys.exit("there is no data")
    dev = dist.init(device, seed=0)
    if scenario == "diverge":
        diverging(dist, Path(folder))
        return
    found = training(dist, dev, Path(folder)) if scenario == "train" else failing(dist, scenario)
    aj.save(Path(folder, f"{scenario}-{dist.rank()}-of-{dist.size()}"), found)


if __name__ == "__main__":
    main(*sys.argv[1:])
