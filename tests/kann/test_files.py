"""The file format: round trips, rspamd's wrappings, and damaged files."""

import contextlib
import json
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import msgpack
import numpy as np
import pytest
import zstandard

from functional_nn import kann
from functional_nn.kann._format import decode, encode
from functional_nn.kann._generator import first_normal_draws
from tests.kann.reference_data import FOLDER, MODELS, assert_close, model_arrays, model_path

MLP = model_path("mlp_mse").read_bytes()
SYMBOLS = model_path("rspamd_symbols").read_bytes()
PCA = np.random.default_rng(0).normal(size=(12, 30)).astype(np.float32)
PCA_FRAME = zstandard.compress(struct.pack("<4i", 2, 360, 12, 30) + PCA.tobytes())


def patched(offset, layout, *values):
    data = bytearray(MLP)
    struct.pack_into(layout, data, offset, *values)
    return bytes(data)


def bundle(**changes):
    fields = {"magic": "RNM1", "version": 1, "symbols": ["A", {"B": 1}]}
    fields |= {"ann_data": zstandard.compress(SYMBOLS), "pca_data": PCA_FRAME} | changes
    return msgpack.packb(fields, use_bin_type=False)


def zeros_frame(megabytes):
    """A frame of run-length blocks that does not declare its size."""
    block = (2**17 << 3 | 2).to_bytes(3, "little") + b"\0"
    return zstandard.FRAME_HEADER + b"\0\x38" + block * 8 * megabytes + b"\1\0\0"


@pytest.mark.parametrize("name", MODELS)
def test_loading_and_saving_gives_the_same_bytes(name, tmp_path):
    kann.save(kann.load(model_path(name)), tmp_path / "copy.kan")
    assert (tmp_path / "copy.kan").read_bytes() == model_path(name).read_bytes()


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.zst")), ids=lambda path: path.name)
def test_zstd_frames(path, tmp_path):
    kann.save(kann.load(path), tmp_path / "copy.kan.zst")
    copy = zstandard.decompress((tmp_path / "copy.kan.zst").read_bytes())
    assert copy == path.with_suffix("").read_bytes()


def test_pca_from_an_array_a_file_or_a_bundle(tmp_path):
    features = np.random.default_rng(1).normal(size=(4, 30)).astype(np.float32) / 10
    want = kann.load(SYMBOLS)(features @ PCA.T)
    model = kann.load(SYMBOLS, pca=PCA)
    with pytest.raises(ValueError, match="Pass pca="):
        kann.save(model, tmp_path / "ann")
    kann.save(model, tmp_path / "ann", pca=tmp_path / "pca")
    for each in (
        model,
        kann.load(tmp_path / "ann", pca=tmp_path / "pca"),
        kann.load(SYMBOLS, pca=PCA_FRAME),
        kann.load(bundle()),
        kann.load(zstandard.compress(bundle())),
    ):
        assert each.input_shape == (30,)
        assert_close(each(features), want)
    reference = model_arrays("rspamd_symbols")
    assert_close(kann.load(bundle(pca_data=None))(reference["x"]), reference["out"])
    with pytest.raises(ValueError, match=r"\(30, 12\).*\(12,\)"):
        kann.load(SYMBOLS, pca=PCA.T)


ZSCORE = {"mode": "zscore", "mean": [0.5, -3] * 15, "std": [4, 12.5, 30] * 10}


@pytest.mark.parametrize("stats", [ZSCORE, {"mode": "unit"}], ids=["zscore", "unit"])
def test_features_are_normalised_before_the_projection(stats, tmp_path):
    features = np.random.default_rng(1).normal(size=(4, 30))
    features[0] = 0  # rspamd leaves a vector without length as it is.
    if stats is ZSCORE:
        normalised = (features - stats["mean"]) / stats["std"]
    else:
        normalised = features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-9)
    want = kann.load(SYMBOLS)(normalised @ PCA.T)
    model = kann.load(bundle(norm_stats=stats))
    paths = {name: tmp_path / name for name in ("pca", "norm_stats")}
    with pytest.raises(ValueError, match="Pass norm_stats="):
        kann.save(model, tmp_path / "ann", pca=paths["pca"])
    kann.save(model, tmp_path / "ann", **paths)
    assert json.loads(paths["norm_stats"].read_text()) == stats
    for each in (
        model,
        kann.load(tmp_path / "ann", **paths),
        kann.load(SYMBOLS, pca=PCA, norm_stats=stats),
    ):
        assert_close(each(features), want)


# In this file node 0 starts at byte 8, node 1 (a weight) at 30, and node 2 (cmul) at 52.
DAMAGED = {
    "starts with b''": b"",
    "starts with b'PK": b"PK\3\4" + MLP,
    "ends in node 2": MLP[:70],
    "truncated: its graph needs 236 bytes": MLP[:-1],
    "too long": MLP + b"\0",
    "claims 2147483647 nodes": patched(4, "<i", 2**31 - 1),
    "node 2 claims 2147483647 children": patched(61, "<i", 2**31 - 1),
    "node 2 claims -1 children": patched(61, "<i", -1),
    "node 2 has the unknown operator 39": patched(65, "<H", 39),
    r"node 2 \(relu\) cannot have 2 children": patched(65, "<H", 8),
    "has child 2, which is not an earlier node": patched(67, "<i", 2),
    "has child -1": patched(67, "<i", -1),
    "replaces 9": patched(75, "<i", 9),
    "claims 1073741824 bytes of parameters": patched(79, "<i", 2**30),
    r"node 1 \(var\) needs an array.*limit": patched(44, "<2i", 2**30, 2**30),
    "impossible shape": patched(44, "<2i", -7, 4),
    r"cannot take children of shape \[1, 4\] and \[7, 5\]": patched(44, "<2i", 7, 5),
    "expands past the limit of 268435456": zeros_frame(4096),
    "zstd frame is truncated": zstandard.compress(MLP)[:-3],
    "holds less than it declares|damaged": zstandard.FRAME_HEADER
    + b"\xc0\x38"
    + bytes(4)
    + b"\1\0\0\0",
    "whole rspamd bundle": bundle()[:-9],
    "not an rspamd bundle": bundle(magic="RNM2"),
    "version 2": bundle(version=2),
    "norm_stats.*'minmax'": bundle(norm_stats={"mode": "minmax"}),
    "std must be positive": bundle(norm_stats=ZSCORE | {"std": [0] * 30}),
    "describes 30 features, but the model takes 12": bundle(norm_stats=ZSCORE, pca_data=None),
    "PCA data": bundle(pca_data=struct.pack("<4i", 2, 2**30, 2**15, 2**15)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_gets_a_clear_error_and_no_large_allocation(message):
    tracemalloc.start()
    try:
        with pytest.raises(kann.FormatError, match=message):
            kann.load(DAMAGED[message])
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_file_past_the_limit_is_named():
    with pytest.raises(kann.FormatError, match=r"mlp_mse\.kan: it has 550 bytes.*limit is 100"):
        kann.load(model_path("mlp_mse"), max_bytes=100)


def test_a_stuck_generator_does_not_hang():
    assert first_normal_draws(bytes(32), 10) is None


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, kind = rng.integers(len(data) + 1), rng.integers(6)
        if kind == 0:
            del data[at : at + rng.choice([1, 4, len(data)])]
        elif kind == 1:
            data[at : at + 4] = struct.pack("<i", rng.choice([-1, 0, 2**16, 2**31 - 1, -(2**31)]))
        else:
            data[at : at + 1] = bytes([rng.integers(256 if kind == 2 else 40)])
    return bytes(data)


def fuzz(rounds, traces):
    """A mutant gets a `FormatError`, or it saves back whole and has the inferred shapes."""
    rng = np.random.default_rng(0)
    plain = [model_path(name).read_bytes() for name in MODELS]
    wrapped = [bundle(norm_stats=ZSCORE), zstandard.compress(bundle()), zstandard.compress(MLP)]
    refused = 0
    for _ in range(rounds):
        original = plain[rng.integers(len(plain))]
        data = mutated(original, rng)
        try:
            graph, weights = decode(data)
            assert encode(graph, weights) == data
            is_new = [(n.op, n.children, n.blob) for n in graph.nodes] != [
                (n.op, n.children, n.blob) for n in decode(original)[0].nodes
            ]
            if is_new and traces and not graph.loops:
                traces -= 1
                check_shapes(kann.load(data))
        except kann.FormatError:
            refused += 1
    for _ in range(rounds // 10):
        with contextlib.suppress(kann.FormatError):
            kann.load(mutated(wrapped[rng.integers(len(wrapped))], rng))
    assert rounds / 4 < refused < rounds


def check_shapes(model):
    graph = model.graph
    feeds = {i: jax.ShapeDtypeStruct(graph.shapes[i], np.float32) for i in graph.of_kind("feed")}
    node = len(graph.nodes) - 1
    got = jax.eval_shape(lambda feeds: model.evaluate(node=node, given=feeds), feeds)
    assert got.shape == graph.shapes[node]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.slow
def test_fuzzing_under_caps_on_time_and_memory():
    script = """
import resource
from tests.kann.test_files import fuzz, kann, MLP
kann.load(MLP)  # Starts JAX's threads, whose stacks count as data.
data = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (data + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
fuzz(2000, 4)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
