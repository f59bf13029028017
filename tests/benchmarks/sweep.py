"""Times every op of the conformance table, the layers, optimizers and transfers, beside eager PyTorch.

Each is run at three sizes, forward and with its backward pass, eagerly and compiled. A ratio is adjoin's
time over PyTorch's, so lower is better. Before it is timed, each result is compared with PyTorch's.
"""

import argparse
import functools
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch
from sweep_jobs import catalogue, listed
from sweep_ops import SIZES
from workloads import seconds_per_step

import adjoin as aj

LIMITS = {"tiny": 3, "medium": 3, "large": 1.5}
"""The ratios past which a case counts as slow."""
MODES = "eager", "compiled"
PATIENCE = 600
"""The seconds for which a process waits for the others."""
ROW = "{:<42}{:<8}{:<10}{:>12}{:>10}{:>10}"


def best_seconds(call, synchronize, budget):
    """The best of blocks of calls."""
    end = time.perf_counter() + budget
    times = [seconds_per_step(call, synchronize, 1)]
    while len(times) < 3 or time.perf_counter() < end:
        times.append(seconds_per_step(call, synchronize, max(1, int(budget / 16 / min(times)))))
    return min(times)


def check(name, job):
    expected = listed(job.theirs())
    for call in filter(None, (job.ours, job.compiled)):
        for ours, theirs in zip(listed(call()), expected, strict=True):
            if name.startswith("topk") and ours.dtype.is_integer:
                continue  # PyTorch breaks ties in no particular way
            got, theirs = torch.from_dlpack(ours.astype(aj.float64).copy()), theirs.double()
            scale = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
            tolerance = (2e-2 if ours.dtype is aj.bfloat16 else 1e-3) * scale
            torch.testing.assert_close(got, theirs, rtol=0, atol=tolerance, equal_nan=True)


def ready_calls(args, size, name):
    """For each pass of one case, each mode's call and the way to wait for it, checked and compiled."""
    ours, theirs = aj.device(args.device).synchronize, torch.get_device_module(args.device).synchronize
    with tempfile.TemporaryDirectory() as folder:
        for direction, job in catalogue(SIZES[args.device][size], args.device, folder)[name]():
            job = job if "compiled" in args.modes else job._replace(compiled=None)
            if job.comparable:
                check(name, job)
            calls = {
                "torch": (job.theirs, theirs),
                "eager": (job.ours, ours),
                "compiled": (job.compiled, ours),
            }
            calls = {mode: call for mode, call in calls.items() if call[0] and mode in ("torch", *args.modes)}
            for call, synchronize in calls.values():
                call(), call(), synchronize()
            yield direction, calls


def measure(calls, args):
    """Microseconds for each mode."""
    times = {mode: [] for mode in calls}
    for mode in [*calls] * args.rounds:
        if args.device == "cpu":  # until the other library's threads have stopped spinning
            time.sleep(min(1.2e-3 * args.budget, 0.012))
        times[mode].append(best_seconds(*calls[mode], args.budget / 1e3))
    return {mode: round(1e6 * min(times[mode]), 2) for mode in calls}


def results_of(args, barrier, turn, case):
    """The results of one case, and whether it failed. Processes prepare together, and are timed in turn."""
    torch.backends.cudnn.allow_tf32 = False
    passes, results, failed = ready_calls(args, *case), [], False
    for _ in "forward", "backward":
        try:
            direction, calls = next(passes, (None, None))
        except Exception:  # the other measurements are still worth having
            print(f"{traceback.format_exc()}{case} failed", file=sys.stderr)
            calls, failed = None, True
        barrier.wait(PATIENCE)
        if calls:
            with turn:
                results.append({"name": case[1], "size": case[0], "pass": direction} | measure(calls, args))
        barrier.wait(PATIENCE)
    if args.device == "cuda" and torch.cuda.memory_reserved() > 2**31:  # the processes share the card
        torch.cuda.empty_cache()
    return results, failed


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
    parser.add_argument("device", choices=SIZES)
    parser.add_argument("pattern", nargs="?", default="", help="of the names to run, such as 'sum|conv2d'")
    parser.add_argument("--sizes", nargs="+", choices=LIMITS, default=[*LIMITS])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="the best counts (default: 2)")
    parser.add_argument("--budget", type=float, default=10, metavar="MS", help="of a timing (default: 10)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes that compile for a GPU")
    args = parser.parse_args()
    names = catalogue(SIZES[args.device]["tiny"], args.device, None)
    cases = [(size, name) for size in args.sizes for name in names if re.match(args.pattern, name)]

    results, failed = [], []
    if not args.json:
        print(ROW.format("", "", "", "PyTorch, µs", *MODES))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(args.jobs, context) as pool:
        for start in range(0, len(cases), args.jobs):
            batch = cases[start : start + args.jobs]
            run = functools.partial(results_of, args, manager.Barrier(len(batch)), manager.Lock())
            for case, (found, has_failed) in zip(batch, pool.map(run, batch)):
                results, failed = results + found, failed + [case] * has_failed
                for result in found:
                    print(json.dumps(result) if args.json else line(result), flush=True)
    if not args.json:
        print(summary(results))
    if failed:
        sys.exit(f"failed: {failed}")


if __name__ == "__main__":
    main()
