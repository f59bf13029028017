"""Batches of tensors from arrays and datasets."""

from adjoin.data.collation import collate
from adjoin.data.loader import DataLoader

__all__ = ["DataLoader", "collate"]
