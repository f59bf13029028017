"""Trains a small convolutional network to tell ten kinds of clothing apart.

    python docs/examples/fashion_mnist.py [--data DIR] [--device cpu]

On two cores of an AMD EPYC (Zen 5) its three epochs take about 40 seconds, and reach about 92.5% accuracy
on the test set.

The data is Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
Install Debian's or Ubuntu's package dataset-fashion-mnist, or put the four .gz files from
https://github.com/zalandoresearch/fashion-mnist in a folder and name it with --data.

A seed gives the same weights, batches and dropout on every device; --first-losses 20 shows it.
"""

import argparse
import gzip
import math
import sys
import zlib
from pathlib import Path

import numpy as np
from tqdm import tqdm

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH, EPOCHS, PEAK_RATE = 128, 3, 4e-3


def read_idx(path, item_shape):
    """The array in a gzipped IDX file: a code for the dtype and the number of axes, their sizes, the data."""
    try:
        contents = gzip.decompress(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(f"there is no {path}; --help says how to get the data") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    count = int.from_bytes(contents[4:8], "big")
    header = np.array([0x801 + len(item_shape), count, *item_shape], ">u4").tobytes()
    if not contents.startswith(header) or len(contents) != len(header) + count * math.prod(item_shape):
        raise ValueError(f"{path} is not a whole IDX file of {'28x28 images' if item_shape else 'labels'}")
    return np.frombuffer(contents, np.uint8, offset=len(header)).reshape(count, *item_shape)


def read_split(folder, split, least):
    """The images and labels of "train" or "t10k", on the default device."""
    images = read_idx(folder / f"{split}-images-idx3-ubyte.gz", (28, 28))
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte.gz", ())
    if not least <= len(images) == len(labels) or labels.max() > 9:
        raise ValueError(
            f"{folder}: {split} has {len(images)} images and {len(labels)} labels, "
            f"but needs at least {least} images with a label from 0 to 9 for each"
        )
    return aj.asarray(images), aj.asarray(labels, dtype=aj.int64)


def stage(inputs, outputs):
    # Pooling comes early, so that the layers after it have a quarter of the work.
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


class Classifier(nn.Module):
    """Takes (batch, 28, 28) bytes, and scores the ten kinds."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(stage(1, 32), stage(32, 64), nn.Flatten())
        self.hidden = nn.Sequential(nn.Linear(64 * 7 * 7, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.25), nn.Linear(128, 10))

    def forward(self, images):
        pixels = images[:, None].astype(aj.float32) / 255
        return self.head(self.hidden(self.features(pixels)))


@aj.compile  # the whole step is one program: forward, backward and the update
def train_step(model, opt, images, labels, rows):
    loss = F.cross_entropy(model(images[rows]), labels[rows])
    opt.step(loss.backward())
    return loss


@aj.compile
def count_right(model, images, labels):
    with aj.no_grad():
        return aj.sum(model(images).argmax(axis=1) == labels)


def accuracy(model, images, labels):
    model.eval()
    parts = [slice(start, start + 250) for start in range(0, len(images), 250)]
    right = sum(count_right(model, images[part], labels[part]) for part in parts)
    model.train()
    return right.item() / len(images)


def run(args, device):
    train, test = read_split(args.data, "train", BATCH), read_split(args.data, "t10k", 1)
    model = Classifier()
    opt = optim.AdamW(model.parameters(), weight_decay=0.05)
    print(f"{sum(p.size for p in model.parameters()):,} parameters, {len(train[0]):,} images, on {device}")

    batches = len(train[0]) // BATCH
    step, steps = 0, args.epochs * batches
    for epoch in range(1, args.epochs + 1):
        order, total = aj.random.permutation(len(train[0])), 0.0
        for batch in tqdm(range(batches), f"epoch {epoch}", leave=False, unit="step", mininterval=0.5):
            step += 1
            opt.lr = PEAK_RATE * np.interp(step / steps, [0, 0.2, 1], [0, 1, 0])
            loss = train_step(model, opt, *train, order[batch * BATCH : (batch + 1) * BATCH])
            total += loss  # on the device: reading a number would wait for it
            if args.first_losses:
                tqdm.write(f"step {step}: loss {loss:.6f}")
                if step == args.first_losses:
                    return
        print(f"epoch {epoch}: loss {total / batches:.4f}, test accuracy {accuracy(model, *test):.2%}")


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=DATA, metavar="DIR", help=f"default: {DATA}")
    parser.add_argument("--device", default="auto", help="such as cpu or cuda (default: the fastest)")
    parser.add_argument("--seed", type=int, default=0, help="for weights, batches and dropout (default: 0)")
    parser.add_argument(
        "--epochs", type=int, default=EPOCHS, help=f"passes over the data (default: {EPOCHS})"
    )
    parser.add_argument("--first-losses", type=int, metavar="N", help="print the first N losses, then stop")
    args = parser.parse_args(argv)
    try:
        with aj.device(args.device, seed=args.seed) as device:
            run(args, device)
    except (OSError, ValueError, aj.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
