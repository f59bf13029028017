"""Trains a classifier on any number of ranks, and resumes from its checkpoint on any other number.

    mpiexec -n 4 python docs/examples/data_parallel.py --epochs 2 --checkpoint run.safetensors
    mpiexec -n 2 python docs/examples/data_parallel.py --epochs 4 --checkpoint run.safetensors

The task is made up: to tell which of ten directions a noisy point lies in. The lines with `dist` are all that
differs from a script for one device.
"""

import argparse
from pathlib import Path

import numpy as np

import adjoin as aj
import adjoin_distributed as dist
from adjoin import nn, optim
from adjoin.data import DataLoader
from adjoin.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=2, help="to train up to (default: 2)")
parser.add_argument("--checkpoint", type=Path, help="read if it exists, and written after each epoch")
parser.add_argument("--device", default="auto", help="cpu or cuda (default: the faster)")
args = parser.parse_args()

dev = dist.init(args.device, seed=0)

rng = np.random.default_rng(0)
labels = rng.integers(0, 10, 5000)
points = rng.standard_normal((10, 32), "f4")[labels] + 2 * rng.standard_normal((5000, 32), "f4")
loader = dist.shard(DataLoader((points, labels), batch_size=128, shuffle=True))

model = dist.broadcast(nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)))
opt = optim.AdamW(model.parameters(), lr=1e-3)
parts = {"model": model, "opt": opt, "loader": loader}

if args.checkpoint and args.checkpoint.exists():
    saved = aj.load(args.checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    dev.set_rng_state(saved["rng"])


@aj.compile
def step(x, y):
    loss = F.cross_entropy(model(x), y)
    grads, loss = dist.average((loss.backward(), loss), len(x))
    opt.step(grads)
    return loss


for epoch in range(loader.epoch, args.epochs):
    losses = [step(x, y) for x, y in loader]
    if dist.rank() == 0:
        print(f"epoch {epoch + 1} on {dist.size()} ranks: loss {aj.stack(losses).mean().item():.3f}")
    if args.checkpoint:
        dist.save(
            args.checkpoint,
            {name: part.state_dict() for name, part in parts.items()} | {"rng": dev.rng_state()},
        )
