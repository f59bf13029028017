"""The training workloads and how they are timed, the same for every framework.

A step is forward, cross-entropy, backward and an AdamW update. `bf16` means float32 weights with bfloat16
matrix products; `f32` means true float32, without TF32.
"""

import argparse
import ast
import json
import statistics
import time

import numpy as np

WORKLOADS = {
    "cuda": {
        "mlp": dict(kind="mlp", batch=128, widths=(784, 512, 512, 10), dtype="f32"),
        "lstm": dict(kind="lstm", batch=64, seq=32, dim=256, vocab=256, dtype="f32"),
        "cnn": dict(kind="cnn", batch=128, side=32, channels=(3, 32, 64, 128), dtype="bf16"),
        "gpt-tiny": dict(kind="gpt", batch=16, seq=128, dim=128, heads=4, layers=4, vocab=256, dtype="bf16"),
        "resnet18": dict(kind="resnet", batch=128, side=224, dtype="bf16"),
        "gpt2": dict(kind="gpt", batch=8, seq=1024, dim=768, heads=12, layers=12, vocab=50304, dtype="bf16"),
    },
    "cpu": {
        "mlp": dict(kind="mlp", batch=128, widths=(784, 512, 512, 10), dtype="f32"),
        "lstm": dict(kind="lstm", batch=32, seq=32, dim=128, vocab=256, dtype="f32"),
        "cnn": dict(kind="cnn", batch=32, side=32, channels=(3, 32, 64, 128), dtype="f32"),
        "gpt-tiny": dict(kind="gpt", batch=8, seq=128, dim=128, heads=4, layers=4, vocab=256, dtype="f32"),
    },
}

OTHERS = {
    "gru": dict(kind="gru", batch=48, seq=40, dim=192, vocab=200, dtype="f32"),
    "cell": dict(kind="cell", batch=48, seq=40, dim=192, vocab=200, dtype="f32"),
    "vit": dict(kind="vit", batch=64, side=56, patch=8, dim=192, heads=3, layers=6, dtype="bf16"),
    "llama": dict(kind="llama", batch=8, seq=256, dim=512, heads=8, layers=4, vocab=4000, dtype="bf16"),
    "unet": dict(kind="unet", batch=16, side=96, channels=(32, 64, 128), dtype="bf16"),
}
"""These run only when they are named."""


def workload(device, name):
    """A row of the table, with sizes changed as in `gpt-tiny:dim=192:seq=100`."""
    base, *changes = name.split(":")
    rows = OTHERS | WORKLOADS["cuda"] | WORKLOADS[device]  # the CPU can try the large ones too
    if base not in rows:
        raise ValueError(f"there is no workload {base!r}; these exist: {', '.join(rows)}")
    row = dict(rows[base])
    for change in changes:
        key, _, value = change.partition("=")
        if key not in row or not value:
            raise ValueError(f"{name}: a change is KEY=VALUE, with one of the keys {', '.join(row)}")
        row[key] = value if isinstance(row[key], str) else ast.literal_eval(value)
    return row


def command_line(description):
    """A parser for `DEVICE [WORKLOAD...]`, to go to `parse`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=WORKLOADS)
    parser.add_argument(
        "workloads", nargs="*", help="such as mlp or gpt-tiny:dim=192 (default: all the device's)"
    )
    return parser


def parse(parser):
    """The arguments, with `workloads` as rows by name."""
    args = parser.parse_intermixed_args()
    try:
        args.workloads = {
            name: workload(args.device, name) for name in args.workloads or WORKLOADS[args.device]
        }
    except (ValueError, SyntaxError) as error:
        parser.error(str(error))
    return args


def batch(w):
    """Random inputs and labels for workload `w`, the same on every call. Images are NCHW."""
    rng, size = np.random.default_rng(0), w["batch"]
    if "vocab" in w:
        return rng.integers(0, w["vocab"], (size, w["seq"])), rng.integers(0, w["vocab"], size * w["seq"])
    shape = (w["widths"][0],) if w["kind"] == "mlp" else (3, w["side"], w["side"])
    return rng.standard_normal((size, *shape), dtype="f4"), rng.integers(0, 10, size)


def seconds_per_step(step, synchronize, steps):
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return (time.perf_counter() - start) / steps


def steady_ms(step, synchronize, budget=1.5):
    """The median over seven blocks of steps, which take about `budget` seconds together."""
    steps = max(2, int(budget / 7 / seconds_per_step(step, synchronize, 3)))
    return 1e3 * statistics.median(seconds_per_step(step, synchronize, steps) for _ in range(7))


def report(mode, ms, first_s=None, peak_bytes=None):
    """Prints a runner's result for compare.py."""
    first_s, peak_mb = first_s and round(first_s, 3), peak_bytes and peak_bytes >> 20
    print(json.dumps(dict(mode=mode, ms=round(ms, 4), first_s=first_s, peak_mb=peak_mb)), flush=True)
