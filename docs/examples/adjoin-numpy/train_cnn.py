"""Trains a small CNN to tell which way stripes run: `python train_cnn.py DEVICE`. It must reach 90%."""

import sys

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F


def batch(size):
    """Noisy images with level, upright or slanted stripes."""
    labels, rows = aj.random.randint(0, 3, size), aj.arange(12)
    kind = labels.reshape(size, 1, 1, 1)
    phase = rows[:, None] * (kind != 0) + rows * (kind != 1) + 6 * aj.random.uniform(kind.shape)
    return aj.sin(phase) + aj.random.normal(phase.shape), labels


with aj.device(sys.argv[1], seed=0):
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 3)),
    )
    opt = optim.AdamW(model.parameters(), lr=0.01)

    @aj.compile
    def step(images, labels):
        opt.step(F.cross_entropy(model(images), labels).backward())

    for _ in range(100):
        step(*batch(32))
    images, labels = batch(200)
    accuracy = (model.eval()(images).argmax(axis=1) == labels).astype(aj.float32).mean().item()

print(f"{accuracy:.1%} of new images are right")
sys.exit(accuracy < 0.9)
