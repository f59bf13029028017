"""Times every op of the conformance table, the layers, optimizers and transfers, beside eager PyTorch.

Each is run at three sizes, forward and with its backward pass, eagerly and compiled. A ratio is adjoin's
time over PyTorch's, so lower is better. Before it is timed, each result is compared with PyTorch's.
"""

import argparse
import json
import re
import statistics
import tempfile
import time

import numpy as np
import torch
from sweep_jobs import catalogue, listed
from sweep_ops import SIZES
from workloads import seconds_per_step

import adjoin as aj

LIMITS = {"tiny": 3, "medium": 3, "large": 1.5}
"""The ratios past which a case counts as slow."""
MODES = "eager", "compiled"
ROW = "{:<42}{:<8}{:<10}{:>12}{:>10}{:>10}"


def best_seconds(call, synchronize, budget):
    """The best of blocks of calls."""
    time.sleep(min(1.2 * budget, 0.012))  # until the other library's threads have stopped spinning
    end = time.perf_counter() + budget
    times = [seconds_per_step(call, synchronize, 1)]
    while len(times) < 3 or time.perf_counter() < end:
        times.append(seconds_per_step(call, synchronize, max(1, int(budget / 16 / min(times)))))
    return min(times)


def check(name, job):
    for ours, theirs in zip(listed(job.ours()), listed(job.theirs()), strict=True):
        got, expected = ours.astype(aj.float64).numpy(), theirs.double().cpu().numpy()
        tolerance = 2e-2 if ours.dtype is aj.bfloat16 else 1e-3
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if name.startswith("topk") and ours.dtype.is_integer:
            continue  # PyTorch breaks ties in no particular way
        np.testing.assert_allclose(got, expected, 0, tolerance * scale, err_msg=name)


def measure(job, device, args):
    """Microseconds for each mode."""
    ours, theirs = aj.device(device).synchronize, torch.get_device_module(device).synchronize
    calls = {"torch": (job.theirs, theirs), "eager": (job.ours, ours), "compiled": (job.compiled, ours)}
    calls = {mode: call for mode, call in calls.items() if call[0] and mode in ("torch", *args.modes)}
    for call, _ in calls.values():
        call()
    rounds = [
        {mode: best_seconds(*call, args.budget / 1e3) for mode, call in calls.items()}
        for _ in range(args.rounds)
    ]
    return {mode: round(1e6 * min(times[mode] for times in rounds), 2) for mode in calls}


def ratios(result):
    return {mode: result[mode] / result["torch"] for mode in MODES if mode in result}


def line(result):
    cells = [f"{ratio:.2f}" if (ratio := ratios(result).get(mode)) else "" for mode in MODES]
    return ROW.format(result["name"], result["size"], result["pass"], f"{result['torch']:,.1f}", *cells)


def summary(results):
    """The slow cases, worst first, and the geometric means."""
    lines = []
    for size, limit in LIMITS.items():
        own = [result for result in results if result["size"] == size]
        slow = [result for result in own if max(ratios(result).values(), default=0) > limit]
        lines += ["", *map(line, sorted(slow, key=lambda result: -max(ratios(result).values())))] * bool(own)
        for mode in MODES:
            if found := [ratios(result)[mode] for result in own if mode in result]:
                mean, past = statistics.geometric_mean(found), sum(ratio > limit for ratio in found)
                lines.append(
                    f"{size}, {mode}: geometric mean {mean:.2f}; {past} of {len(found)} past {limit}"
                )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("pattern", nargs="?", default="", help="of the names to run, such as 'sum|conv2d'")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="the best counts (default: 2)")
    parser.add_argument("--budget", type=float, default=10, metavar="MS", help="of a timing (default: 10)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False

    results = []
    if not args.json:
        print(ROW.format("", "", "", "PyTorch, µs", *MODES))
    with tempfile.TemporaryDirectory() as folder:
        for size in args.sizes:
            for name, jobs in catalogue(SIZES[size], args.device, folder).items():
                for direction, job in jobs() if re.match(args.pattern, name) else ():
                    if job.comparable:
                        check(name, job)
                    results.append({"name": name, "size": size, "pass": direction})
                    results[-1] |= measure(job, args.device, args)
                    print(json.dumps(results[-1]) if args.json else line(results[-1]), flush=True)
    if not args.json:
        print(summary(results))


if __name__ == "__main__":
    main()
