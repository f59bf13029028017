"""Checks that from the same weights, adjoin's losses follow PyTorch's over ten steps, compiled and eagerly.

The batch stays the same, so the loss falls quickly and a wrong gradient shows. A deviation is the largest
difference between two runs' losses, as a share of the first loss.
"""

import sys

import numpy as np
import run_adjoin
import run_torch
from workloads import command_line, parse

STEPS = 10
LIMITS = {"f32": 1e-3, "bf16": 2e-2}
"""Ten steps of Adam amplify rounding, which is 6e-8 in float32 and 4e-3 in bfloat16."""


def losses(step):
    return np.array([step().item() for _ in range(STEPS)])


def torch_run(w, device):
    """PyTorch's initial weights, and its losses."""
    model, step = run_torch.trainer(w, device, "eager")
    weights = {name: tensor.cpu().numpy().copy() for name, tensor in model.state_dict().items()}
    return weights, losses(step)


def adjoin_losses(w, device, mode, weights):
    model, step = run_adjoin.trainer(w, device, mode)
    model.load_state_dict(weights)
    return losses(step)


def check(name, w, device, verbose):
    """Prints one workload's deviations, and returns whether they are within the limit."""
    weights, expected = torch_run(w, device)
    runs = {mode: adjoin_losses(w, device, mode, weights) for mode in ("compile", "eager")}
    if w["dtype"] == "bf16":  # for scale: what bfloat16 does to PyTorch's own losses
        runs["PyTorch in float32"] = torch_run(w | {"dtype": "f32"}, device)[1]
    deviations = {run: np.abs(found - expected).max() / expected[0] for run, found in runs.items()}
    limit = LIMITS[w["dtype"]]
    good = deviations["compile"] <= limit and deviations["eager"] <= limit
    listed = ", ".join(f"{run} {deviation:.1e}" for run, deviation in deviations.items())
    print(
        f"{'ok' if good else 'FAIL':<4} {name:<9} {w['dtype']:<4}",
        f"loss {expected[0]:.4f} to {expected[-1]:.4f}, largest deviation (limit {limit:.0e}): {listed}",
        flush=True,
    )
    if verbose or not good:
        for run, found in ({"PyTorch": expected} | runs).items():
            print(f"  {run:>18}", *(f"{loss:9.5f}" for loss in found))
    return good


def main():
    parser = command_line(__doc__)
    parser.add_argument("--verbose", action="store_true", help="print every loss")
    args = parse(parser)
    failed = [name for name, w in args.workloads.items() if not check(name, w, args.device, args.verbose)]
    if failed:
        sys.exit(f"the losses differ on {', '.join(failed)}")


if __name__ == "__main__":
    main()
