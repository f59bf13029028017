"""Times a training step in adjoin and in its peers, and prints how many times as fast adjoin is.

Every mode runs in a process of its own. Rounds alternate between them and the best round counts, because
a busy machine only ever adds time. Caches start empty, so the first step includes all compiling.
Keep the machine otherwise idle: PyTorch's threads can be 100 times slower when they must share their cores.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import command_line, parse

PEERS = ["torch-eager", "torch-compile", "jax-jit"]
CACHES = ["ADJOIN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"]
ROW = "{:<22}{:>10}{:>15}{:>10}{:>17}{:>15}"


def measure(device, name, modes, rounds):
    """Each mode's result from its first round with the best time of all, and the modes that failed."""
    results, failed = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for mode in modes * rounds:
            if mode in failed:
                continue
            library, how = mode.split("-")
            done = subprocess.run(
                [sys.executable, Path(__file__).with_name(f"run_{library}.py"), device, name, how],
                env=os.environ | {cache: str(Path(folder, mode, cache)) for cache in CACHES},
                capture_output=True,
                text=True,
            )
            if done.returncode:  # the other measurements are still worth having
                print(f"{done.stderr[-2000:]}{mode} failed on {name}", file=sys.stderr)
                failed.append(mode)
            for result in (
                json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"mode"')
            ):
                kept = results.setdefault(result["mode"], result)
                kept["ms"] = min(kept["ms"], result["ms"])
    return results, failed


def speedups(results):
    """For each of adjoin's modes, how many times as fast it is as each peer."""
    ours = [mode for mode in results if mode.startswith("adjoin")]
    return {
        mode: {
            peer: round(results[peer]["ms"] / results[mode]["ms"], 2) for peer in results if peer not in ours
        }
        for mode in ours
    }


def table(name, results):
    ratios = speedups(results)
    lines = [ROW.format(name, "ms a step", "first step, s", "peak MB", "adjoin-compile", "adjoin-eager")]
    for mode, result in results.items():
        against = [ratios.get(ours, {}).get(mode) for ours in ("adjoin-compile", "adjoin-eager")]
        values = result["ms"], result["first_s"], result["peak_mb"], *against
        forms = "{:.3f}", "{:.2f}", "{:,}", "{:.2f}x as fast", "{:.2f}x as fast"
        cells = ["" if value is None else form.format(value) for form, value in zip(forms, values)]
        lines.append(ROW.format(f"  {mode}", *cells).rstrip())
    return "\n".join(lines) + "\n"


def main():
    installed = [peer for peer in PEERS if importlib.util.find_spec(peer.split("-")[0])]
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=1, metavar="N", help="runs of each mode (default: 1)")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=installed, help="default: those installed"
    )
    parser.add_argument("--no-eager", action="store_true", help="time adjoin only compiled")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each workload")
    args = parse(parser)
    modes = ["adjoin-compile", *([] if args.no_eager else ["adjoin-eager"]), *args.peers]

    failures = []
    for name in args.workloads:
        results, failed = measure(args.device, name, modes, args.rounds)
        failures += [f"{mode} on {name}" for mode in failed]
        line = dict(
            workload=name, device=args.device, speedups=speedups(results), results=[*results.values()]
        )
        print(json.dumps(line) if args.json else table(name, results), flush=True)
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
