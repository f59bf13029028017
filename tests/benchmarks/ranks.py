"""How data-parallel training scales: `python tests/benchmarks/ranks.py [RANKS...] [--device cpu]`.

Each rank has one thread, or one card, and a batch of its own of a fixed size. The first row is the same step
without `average`.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import adjoin as aj
import adjoin_distributed as dist
from adjoin import nn, optim
from adjoin.nn import functional as F


def mlp():
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    return nn.Sequential(*layers), (256, 784)


def cnn():
    layers = [each for n in (3, 32) for each in (nn.Conv2d(n, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 8 * 8, 10)), (64, 3, 32, 32)


def samples_per_second(build, averaged):
    model, shape = build()
    opt = optim.AdamW(dist.broadcast(model).parameters())
    x, y = aj.random.normal(shape), aj.random.randint(0, 10, shape[:1])

    @aj.compile
    def step():
        grads = F.cross_entropy(model(x), y).backward()
        opt.step(dist.average(grads, len(x)) if averaged else grads)

    times = []
    for _ in range(6):  # the first round compiles
        start = time.perf_counter()
        for _ in range(4):
            step()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return 4 * len(x) * dist.size() / statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[1, 2, 4, 8])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        dist.init(args.device, seed=0)
        for averaged in [False, True] if dist.size() == 1 else [True]:
            rates = "".join(f"{samples_per_second(build, averaged):10.0f}" for build in (mlp, cnn))
            if dist.rank() == 0:
                print(f"{dist.size() if averaged else 'plain':>5}{rates}")
        return
    print(f"ranks{'mlp':>10}{'cnn':>10}  samples/s", flush=True)
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    for ranks in args.ranks:
        command = mpiexec, "-n", str(ranks), sys.executable, __file__, "--rank", "--device", args.device
        subprocess.run(command, check=True, env=os.environ | {"ADJOIN_THREADS": "1"})


if __name__ == "__main__":
    main()
