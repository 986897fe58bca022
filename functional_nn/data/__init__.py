"""Readers and batching, in NumPy."""

from functional_nn.data.arrays._arrays import ARRAY_SUFFIXES, read_arrays, read_like
from functional_nn.data.arrays._named import ImageSetName, TableName, named_images, named_table
from functional_nn.data.arrays._pixels import from_pillow
from functional_nn.data.batches._augment import Augmentation
from functional_nn.data.batches._examples import (
    ArraySource,
    Examples,
    Scaling,
    channels_last,
    reshaped,
)
from functional_nn.data.batches._source import (
    Batch,
    Slot,
    Source,
    Splits,
    plan_epoch,
    same_data,
    split_rows,
)
from functional_nn.data.io._download import fetch
from functional_nn.data.io._files import read_text
from functional_nn.data.tables._cells import are_numbers
from functional_nn.data.tables._columns import Columns, Kinds
from functional_nn.data.tables._csv import read_table
from functional_nn.data.tables._table import Table, listing
from functional_nn.data.tables._targets import (
    are_classes,
    class_names,
    class_numbers,
    labelled_rows,
    target_values,
)
from functional_nn.data.text._parallel import read_parallel
from functional_nn.data.text._trees import parse_trees

__all__ = [
    "ARRAY_SUFFIXES",
    "ArraySource",
    "Augmentation",
    "Batch",
    "Columns",
    "Examples",
    "ImageSetName",
    "Kinds",
    "Scaling",
    "Slot",
    "Source",
    "Splits",
    "Table",
    "TableName",
    "are_classes",
    "are_numbers",
    "channels_last",
    "class_names",
    "class_numbers",
    "fetch",
    "from_pillow",
    "labelled_rows",
    "listing",
    "named_images",
    "named_table",
    "parse_trees",
    "plan_epoch",
    "read_arrays",
    "read_like",
    "read_parallel",
    "read_table",
    "read_text",
    "reshaped",
    "same_data",
    "split_rows",
    "target_values",
]
