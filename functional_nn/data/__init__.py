"""Readers and batching, in NumPy."""

from functional_nn.data._download import fetch, find_local
from functional_nn.data._files import read_text
from functional_nn.data._parallel import read_parallel
from functional_nn.data._source import Batch, Slot, Source, Splits, plan_epoch, split_rows
from functional_nn.data._trees import parse_trees

__all__ = [
    "Batch",
    "Slot",
    "Source",
    "Splits",
    "fetch",
    "find_local",
    "parse_trees",
    "plan_epoch",
    "read_parallel",
    "read_text",
    "split_rows",
]
