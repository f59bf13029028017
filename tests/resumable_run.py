"""`resumable_run.py DEVICE FILE STEP` trains on from FILE, if it exists, and is killed after STEP."""

import os
import signal
import sys

import numpy as np

import adjoin as aj
from adjoin import nn, optim
from adjoin.data import DataLoader
from adjoin.nn import functional as F

name, path, last = sys.argv[1:]
rng = np.random.default_rng(0)
data = rng.standard_normal((52, 6), "f4"), rng.integers(3, size=52)
# A resumed run gets other weights and another order, which the file must replace.
with aj.device(name, seed=os.path.exists(path)) as dev:
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
    loader, scaler = DataLoader(data, batch_size=8, shuffle=True), optim.LossScaler(growth_interval=4)
opt, ema = optim.AdamW(model.parameters(), lr=0.05), optim.EMA(model, 0.9)
schedule = optim.lr_scheduler.CosineAnnealingLR(opt, 21)
parts = {"model": model, "opt": opt, "schedule": schedule, "ema": ema, "scaler": scaler, "loader": loader}


@aj.compile
def step(x, y):
    loss = F.cross_entropy(model(x), y)
    scaler.step(opt, scaler.scale(loss).backward(), max_norm=1.0)
    schedule.step()
    ema.update()
    return loss


losses = []
if os.path.exists(path):
    saved = aj.load(path, dev)
    for key, part in parts.items():
        part.load_state_dict(saved[key])
    dev.set_rng_state(saved["rng"])
    losses = saved["losses"]

for _ in range(loader.epoch, 3):
    for x, y in loader:
        losses.append(step(x, y).item())
        if len(losses) % 3 == 0:
            states = {key: part.state_dict() for key, part in parts.items()}
            aj.save(path, states | {"rng": dev.rng_state(), "losses": losses})
        if len(losses) == int(last):
            os.kill(os.getpid(), signal.SIGKILL)
