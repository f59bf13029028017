"""How many threads to use."""

import math
import os
from collections.abc import Iterator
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
    """The cores allowed by each control group around this process. Only Linux has them."""
    for line in _words(membership):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for folder in (root / controllers / path for path in (inner, *inner.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in names for word in _words(folder / name)]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []
