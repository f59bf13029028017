"""Times a compiled step on one batch, and fed by a DataLoader from shuffled arrays: `loading.py DEVICE`."""

import argparse
import time

import numpy as np

import adjoin as aj
from adjoin import nn, optim
from adjoin.data import DataLoader

BATCH, BATCHES, FEATURES = 128, 500, 784


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument(
        "--width", type=int, default=1280, help="of the hidden layers: sets the step's length"
    )
    args = parser.parse_args()
    rng, rows = np.random.default_rng(0), BATCH * BATCHES
    arrays = rng.standard_normal((rows, FEATURES), "f4"), rng.integers(10, size=rows)
    with aj.device(args.device, seed=0) as device:
        hidden = nn.Linear(FEATURES, args.width), nn.ReLU(), nn.Linear(args.width, args.width), nn.ReLU()
        model = nn.Sequential(*hidden, nn.Linear(args.width, 10))
        opt = optim.AdamW(model.parameters())
        step = aj.compile(lambda x, y: opt.step(nn.functional.cross_entropy(model(x), y).backward()))
        sources = {
            "one batch, over and over": [tuple(aj.asarray(array[:BATCH]) for array in arrays)] * BATCHES,
            "arrays on the host": DataLoader(arrays, BATCH, shuffle=True),
            "tensors on the device": DataLoader(tuple(map(aj.asarray, arrays)), BATCH, shuffle=True),
        }
    for name, batches in sources.items():
        epochs = []
        for _ in range(4):
            start = time.perf_counter()
            for x, y in batches:
                step(x, y)
            device.synchronize()
            epochs.append(time.perf_counter() - start)
        print(f"{name:<26}{1e3 * min(epochs) / BATCHES:.4f} ms a step")


if __name__ == "__main__":
    main()
