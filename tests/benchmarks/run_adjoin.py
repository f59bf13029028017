"""Times adjoin: `run_adjoin.py DEVICE WORKLOAD compile|eager`."""

import functools
import sys

from models import build
from workloads import batch, report, seconds_per_step, steady_ms, workload

import adjoin as aj
from adjoin import nn, optim


def trainer(w, device, mode):
    """A new model, and a function that trains it for one step and returns the loss."""
    with aj.device(device, seed=0):
        model = build(w, aj, nn)
        x, y = map(aj.asarray, batch(w))
    opt = optim.AdamW(model.parameters(), lr=1e-3)

    def step(x, y):
        with aj.autocast(aj.bfloat16 if w["dtype"] == "bf16" else None):
            loss = nn.functional.cross_entropy(model(x), y)
        opt.step(loss.backward())
        return loss

    return model, functools.partial(aj.compile(step) if mode == "compile" else step, x, y)


def main(device, name, mode):
    _, step = trainer(workload(device, name), device, mode)
    device, losses = aj.device(device), []
    first = seconds_per_step(lambda: losses.append(step()), device.synchronize, 1)
    ms = steady_ms(step, device.synchronize)
    before, after = losses[0].item(), step().item()
    if not after < before:
        sys.exit(f"the loss went from {before} to {after}: this step does not train")
    report(f"adjoin-{mode}", ms, first, device.memory().peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
