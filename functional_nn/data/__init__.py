"""Readers and batching, in NumPy."""

from functional_nn.data._download import fetch, find_local
from functional_nn.data._files import read_text
from functional_nn.data._source import Batch, Slot, Source, Splits, plan_epoch, split_rows

__all__ = [
    "Batch",
    "Slot",
    "Source",
    "Splits",
    "fetch",
    "find_local",
    "plan_epoch",
    "read_text",
    "split_rows",
]
