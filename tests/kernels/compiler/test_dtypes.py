"""Narrow dtypes and the dot instructions, natively and through their portable lowerings."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fnn_kernels.blocks import narrow, register_tile
from fnn_kernels.compiler import TILE_SETS, cpu_call, current_cpu, use_cpu
from fnn_kernels.compiler.runtime import codegen
from jax.experimental import pallas as pl


def by_rows(function, x, width=16):
    def kernel(x_ref, y_ref):
        y_ref[pl.program_id(0)] = function(x_ref[pl.program_id(0)])

    x = x.reshape(-1, width)
    return np.asarray(cpu_call(kernel, jax.eval_shape(function, x), grid=len(x))(x)).ravel()


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_half_widens_and_rounds_as_numpy_does(dtype, native, monkeypatch):
    if not native:
        monkeypatch.setattr(codegen.Target, "has", lambda *_: False)
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        np.testing.assert_array_equal(by_rows(lambda x: x.astype(np.float32), halves), exact)
        ties = exact / 2 + np.roll(exact, 1) / 2
        x = np.r_[exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ties * 3.7]
        x[abs(x) < 2e-38] = 0
        rounded = by_rows(lambda x: x.astype(dtype), x).astype(np.float32)
        np.testing.assert_array_equal(rounded, x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int16, np.int8, np.uint8])
def test_arithmetic_on_narrow_dtypes(dtype):
    def function(x):
        y = jnp.where(x > 3, x * x, -x) + x.max(-1, keepdims=True)
        return (y.astype(np.int32) + 1).astype(np.float32)

    x = np.arange(-7, 14).astype(dtype)
    np.testing.assert_array_equal(by_rows(function, x, 7), function(x.reshape(3, 7)).ravel())


def tile_product(format, rows, width, depth=64):
    def kernel(a_ref, b_ref, c_ref, left_ref, right_ref):
        @pl.loop(0, depth)
        def _(k):
            for source, target in ((a_ref, left_ref), (b_ref, right_ref)):
                target[k] = format.pack([source[i, k] for i in range(format.group)])

        c_ref[...] = register_tile.product(
            depth, lambda k: left_ref[k], lambda k: right_ref[k], format.zeros(rows, width), format
        ).astype(np.float32)

    scratch = [jax.ShapeDtypeStruct((depth, size), format.word) for size in (rows, width)]
    ranges = {"uint8": (0, 256), "int8": (-127, 128)}.get(format.name, (-256, 256)), (-127, 128)
    rng = np.random.default_rng(0)
    factors = [
        rng.integers(*bounds, (format.group, depth, size)).astype(np.float32)
        for bounds, size in zip(ranges, (rows, width), strict=True)
    ]
    result = jax.ShapeDtypeStruct((rows, width), np.float32)
    return cpu_call(kernel, result, scratch_shapes=scratch), factors


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("format", [narrow.BFLOAT16, narrow.INT16, narrow.INT8, narrow.UINT8])
def test_each_format_multiplies_small_integers_exactly(format, native):
    cpu = current_cpu()
    with use_cpu(cpu if native else cpu._replace(features=())):
        multiply, (a, b) = tile_product(format, 3, 21)
        np.testing.assert_array_equal(multiply(a, b), np.einsum("gki,gkj->ij", a, b))


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("tiles", "target", "feature", "precision", "mnemonic"),
    [
        ("avx512", (X86, "znver4"), "avx512bf16", "bfloat16", "vdpbf16ps"),
        ("avx512", (X86, "cascadelake"), "avx512vnni", "bfloat16", "vpdpwssd"),
        ("avx512", (X86, "cascadelake"), "avx512vnni", "int8", "vpdpbusd"),
        ("avx2", (X86, "alderlake"), "avxvnni", "int8", "vpdpbusd"),
        ("avx2", (X86, "znver3"), "avx2", "bfloat16", "vpmaddwd"),
        ("neon", (ARM, "neoverse-v1"), "bf16", "bfloat16", "bfdot"),
        ("neon", (ARM, "neoverse-n1"), "dotprod", "int8", "sdot"),
    ],
)
def test_other_processors_get_their_instruction(tiles, target, feature, precision, mnemonic):
    cpu = TILE_SETS[tiles].with_features(feature)
    with use_cpu(cpu):
        width = cpu.tile_vectors * cpu.lanes
        format = narrow.format_for(precision)
        rows = register_tile.tile_rows(width, format=format)
        multiply, factors = tile_product(format, rows, width)
        (call,) = jax.make_jaxpr(multiply)(*factors).eqns
    listing = codegen.assembly(call.params["program"].module_ir(), codegen.Target(*target))
    (body,) = (
        loop
        for _, loop in re.findall(r"(?sm)^(\.LBB0_\d+):(.*?)\s\1$", listing)
        if mnemonic in loop
    )
    assert body.count(mnemonic) >= rows * cpu.tile_vectors
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|st[rp]\s+q.*\[sp", body), "a sum is spilled"
