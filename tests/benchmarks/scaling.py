"""Times the CPU's compiled training steps on 1, 2, 4, … threads: `scaling.py cpu [WORKLOAD...]`."""

from run_adjoin import trainer
from workloads import command_line, parse, steady_ms

import adjoin as aj
from adjoin_cpu import CpuBackend
from adjoin_cpu.cores import thread_count


def main():
    parser = command_line(__doc__)
    parser.add_argument("--budget", type=float, default=1.5, metavar="S", help="of a timing (default: 1.5)")
    args = parse(parser)
    if args.device != "cpu":
        parser.error("only the CPU has threads")
    most, alone = thread_count(), {}
    print(f"{'threads':<8}" + "".join(f"{name:>22}" for name in args.workloads))
    for threads in sorted({min(1 << power, most) for power in range(most.bit_length() + 1)}):
        device, cells = aj.Device("cpu", CpuBackend(threads=threads)), []
        for name, w in args.workloads.items():
            _, step = trainer(w, device, "compile")
            step()
            ms = steady_ms(step, device.synchronize, args.budget)
            cells.append(f"{ms:.3f} ms, {alone.setdefault(name, ms) / ms:.1f}x")
        print(f"{threads:<8}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
