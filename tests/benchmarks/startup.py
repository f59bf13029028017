"""Times what comes before the steady state: importing, and compiling ever deeper models."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from run_adjoin import trainer
from workloads import seconds_per_step, workload

import adjoin as aj

FIRST_OP = "import {0}; print(({0}.ones(4, device={1!r}) + 1).sum().item())"


def first_op_seconds(library, device, cache):
    """Of a whole process, from the interpreter's start to its end."""
    command, start = [sys.executable, "-c", FIRST_OP.format(library, device)], time.perf_counter()
    subprocess.run(command, env=os.environ | {"ADJOIN_CACHE": cache}, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--layers", type=int, nargs="*", default=[4, 40, 400])
    args = parser.parse_args()
    rounds = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append(
                [first_op_seconds(name, args.device, cache) for name in ("adjoin", "adjoin", "torch")]
            )
    empty, filled, peer = map(min, zip(*rounds))
    print(
        f"import and a first op: {filled:.3f} s, or {empty:.3f} s with an empty cache; PyTorch {peer:.3f} s"
    )

    for number, layers in enumerate([1, *args.layers]):
        w = workload(args.device, f"gpt-tiny:batch=2:seq=16:dim=32:layers={layers}")
        seconds = seconds_per_step(
            trainer(w, args.device, "compile")[1], aj.device(args.device).synchronize, 1
        )
        if number:  # the first model only compiles the kernels that all share
            print(f"first step of {layers} layers: {seconds:.2f} s, {1e3 * seconds / layers:.1f} ms a layer")


if __name__ == "__main__":
    main()
