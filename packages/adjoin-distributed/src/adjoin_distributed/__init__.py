"""Data-parallel training: one process for each device, started by `mpiexec`."""

from adjoin_distributed.job import barrier, init, rank, size
from adjoin_distributed.reductions import average, total
from adjoin_distributed.replicas import broadcast, save, shard
from adjoin_distributed.transports import RankError

__all__ = ["RankError", "average", "barrier", "broadcast", "init", "rank", "save", "shard", "size", "total"]
