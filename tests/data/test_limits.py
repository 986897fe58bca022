"""A small compressed file cannot swell past the limit."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from functional_nn import data
from functional_nn.data.io import _files

ROWS = 5000
WRITERS = {
    "zeros.csv.gz": lambda path: path.write_bytes(gzip.compress(b"a,b\n" + b"0,0\n" * ROWS)),
    "zeros.parquet": lambda path: pa.parquet.write_table(pa.table({"a": np.zeros(ROWS)}), path),
    "zeros.npz": lambda path: np.savez_compressed(path, x=np.zeros((ROWS, 1)), y=np.zeros(ROWS)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_limit_is_on_the_unpacked_size(name, tmp_path, monkeypatch):
    path, read = tmp_path / name, data.read_arrays if name.endswith("npz") else data.read_table
    WRITERS[name](path)
    assert path.stat().st_size < ROWS
    assert read(path)
    monkeypatch.setattr(_files, "_MAX_UNPACKED_BYTES", ROWS)
    with pytest.raises(ValueError, match=f"{name} holds over"):
        read(path)
