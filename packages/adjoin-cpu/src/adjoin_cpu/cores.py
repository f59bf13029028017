"""How many threads, and how much memory, the process may use."""

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

MAX_THREADS = 1024


def thread_count() -> int:
    """`$ADJOIN_THREADS`, else the cores that this process may run on and has the quota for."""
    if setting := os.environ.get("ADJOIN_THREADS"):
        if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise ValueError(f"ADJOIN_THREADS must be a number from 1 to {MAX_THREADS}, not {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))


def quotas(root: Path, membership: Path) -> Iterator[int]:
    """The cores allowed by each control group around this process."""
    for folder, is_unified in _control_groups(root, membership, "cpu"):
        names = ("cpu.max",) if is_unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in names for word in _words(folder / name)]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def memory_limit(root: Path = Path("/")) -> int | None:
    """The bytes, swap included, past which Linux would kill this process. Other systems give None."""
    words = _words(root / "proc/meminfo")
    sizes = {name: 1024 * int(size) for name, size in pairwise(words) if name in ("MemTotal:", "SwapTotal:")}
    limits = [sizes.get("MemTotal:", 0)]
    for folder, is_unified in _control_groups(root / "sys/fs/cgroup", root / "proc/self/cgroup", "memory"):
        words = _words(folder / ("memory.max" if is_unified else "memory.limit_in_bytes"))
        limits += [int(word) for word in words if word.isdecimal()]
    return min(limits) + sizes.get("SwapTotal:", 0) if sizes else None


def _control_groups(root: Path, membership: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each group around this process, and whether it is of version 2. Only Linux has them."""
    for line in _words(membership):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from ((root / controllers / path, not controllers) for path in (inner, *inner.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []
