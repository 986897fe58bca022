"""Readers and batching, in NumPy."""

from functional_nn.data._arrays import ARRAY_SUFFIXES, read_arrays, read_like
from functional_nn.data._augment import Augmentation
from functional_nn.data._cells import looks_numeric
from functional_nn.data._columns import Columns
from functional_nn.data._download import fetch, find_local
from functional_nn.data._examples import ArraySource, Examples, Scaling, channels_last, reshaped
from functional_nn.data._files import read_text
from functional_nn.data._named import ImageSetName, TableName, named_images, named_table
from functional_nn.data._parallel import read_parallel
from functional_nn.data._source import Batch, Slot, Source, Splits, plan_epoch, split_rows
from functional_nn.data._table import Table, read_table
from functional_nn.data._targets import (
    are_classes,
    class_names,
    class_numbers,
    required_targets,
    table_labels,
    target_values,
    with_target,
)
from functional_nn.data._trees import parse_trees

__all__ = [
    "ARRAY_SUFFIXES",
    "ArraySource",
    "Augmentation",
    "Batch",
    "Columns",
    "Examples",
    "ImageSetName",
    "Scaling",
    "Slot",
    "Source",
    "Splits",
    "Table",
    "TableName",
    "are_classes",
    "channels_last",
    "class_names",
    "class_numbers",
    "fetch",
    "find_local",
    "looks_numeric",
    "named_images",
    "named_table",
    "parse_trees",
    "plan_epoch",
    "read_arrays",
    "read_like",
    "read_parallel",
    "read_table",
    "read_text",
    "required_targets",
    "reshaped",
    "split_rows",
    "table_labels",
    "target_values",
    "with_target",
]
