"""Readers and batching, in NumPy."""

from functional_nn.data.arrays._arrays import ARRAY_SUFFIXES, read_arrays, read_like
from functional_nn.data.arrays._named import ImageSetName, TableName, named_images, named_table
from functional_nn.data.arrays._pixels import Decoding, from_pillow, pretrained_images
from functional_nn.data.batches._augment import Augmentation
from functional_nn.data.batches._examples import (
    ArraySource,
    Examples,
    Framing,
    Scaling,
    channels_last,
    is_constant,
    reshaped,
)
from functional_nn.data.batches._source import (
    Batch,
    Slot,
    Source,
    Splits,
    plan_epoch,
    same_data,
)
from functional_nn.data.batches._splitting import (
    copy_groups,
    row_keys,
    split_by_time,
    split_rows,
)
from functional_nn.data.io._download import fetch
from functional_nn.data.io._files import read_text
from functional_nn.data.tables._cells import are_numbers
from functional_nn.data.tables._columns import Columns
from functional_nn.data.tables._copies import cell_keys, comparable
from functional_nn.data.tables._frames import table_from
from functional_nn.data.tables._learning import Kinds
from functional_nn.data.tables._read import WORKBOOK_SUFFIXES, read_frame, read_table
from functional_nn.data.tables._table import Table, listing
from functional_nn.data.tables._targets import (
    are_classes,
    class_names,
    class_numbers,
    labelled_rows,
    learn_stretch,
    target_values,
)
from functional_nn.data.tables._totals import find_totals
from functional_nn.data.text._parallel import read_parallel
from functional_nn.data.text._trees import parse_trees

__all__ = [
    "ARRAY_SUFFIXES",
    "WORKBOOK_SUFFIXES",
    "ArraySource",
    "Augmentation",
    "Batch",
    "Columns",
    "Decoding",
    "Examples",
    "Framing",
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
    "cell_keys",
    "channels_last",
    "class_names",
    "class_numbers",
    "comparable",
    "copy_groups",
    "fetch",
    "find_totals",
    "from_pillow",
    "is_constant",
    "labelled_rows",
    "learn_stretch",
    "listing",
    "named_images",
    "named_table",
    "parse_trees",
    "plan_epoch",
    "pretrained_images",
    "read_arrays",
    "read_frame",
    "read_like",
    "read_parallel",
    "read_table",
    "read_text",
    "reshaped",
    "row_keys",
    "same_data",
    "split_by_time",
    "split_rows",
    "table_from",
    "target_values",
]
