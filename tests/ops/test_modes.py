"""MegEngine's mode names, dtype rules and quantized types."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functional_nn import ops
from functional_nn.ops.megengine._modes import MODES
from tests.ops.table import run_once

FLOATS = 0.5, 2.0, 3.0, -1.0
# Each mode's value at as many of those operands as it takes, worked out apart from the library.
AT_FLOATS = {
    **{"NEGATE": -0.5, "ABS": 0.5, "ADD": 2.5, "SUB": -1.5, "MUL": 1, "RELU": 0.5, "MAX": 2},
    **{"FUSE_ADD_RELU": 2.5, "MIN": 0.5, "LT": 1, "LEQ": 1, "EQ": 0, "FLOOR_DIV": 0, "MOD": 0.5},
    **{"SWITCH_GT0": 2, "COND_LEQ_MOV": 3, "FUSE_MUL_ADD3": 4, "FUSE_MUL_ADD4": -2, "ABS_GRAD": 2},
    **{"SIGMOID_GRAD": 0.5, "TANH_GRAD": 1.5, "SIN": 0.479426, "COS": 0.877583, "ASIN": 0.523599},
    **{"ACOS": 1.047198, "TANH": 0.462117, "EXP": 1.648721, "EXPM1": 0.648721, "LOG": -0.693147},
    **{"LOG1P": 0.405465, "SIGMOID": 0.622459, "ERF": 0.5205, "ERFC": 0.4795, "ERFINV": 0.476936},
    **{"ERFCINV": 0.476936, "TRUE_DIV": 0.25, "POW": 0.25, "CEIL": 1, "FLOOR": 0, "ROUND": 1},
    **{"ATAN2": 0.244979, "LOG_SUM_EXP": 2.201413, "FAST_TANH": 0.465812, "H_SWISH": 0.291667},
    **{"SILU": 0.31123, "GELU": 0.345731, "FAST_TANH_GRAD": 1.610782, "H_SWISH_GRAD": 1.333333},
    **{"SILU_GRAD": 1.479922, "GELU_GRAD": 1.73499, "FUSE_ADD_SIGMOID": 0.924142},
    **{"FUSE_ADD_TANH": 0.986614, "FUSE_ADD_H_SWISH": 2.291667},
}
EXACT = [
    ("ABS", np.int8, [[-3, -128]], [3, -128]),
    ("ADD", np.int8, [100, 100], -56),
    ("LT", np.int16, [[1, 2], 2], [1, 0]),
    ("LEQ", np.int16, [[2, 3], 2], [1, 0]),
    ("EQ", bool, [[1, 0], 1], [1, 0]),
    ("FLOOR_DIV", np.int32, [-7, 2], -4),
    ("MOD", np.int32, [-7, 2], -1),
    ("RELU", np.int8, [[-1, 2]], [0, 2]),
    ("FUSE_ADD_RELU", np.int8, [[-3, 2], 1], [0, 3]),
    ("SWITCH_GT0", np.int8, [[0, 1], 5], [0, 5]),
    ("ABS_GRAD", np.int8, [[0, 1], 5], [-5, 5]),
    ("SHL", np.int8, [3, 2], 12),
    ("SHR", np.int8, [-128, 2], -32),
    ("SHR", np.uint8, [128, 2], 32),
    ("RMULH", np.int8, [[64, 1, -1, -128], [64, 64, 64, -128]], [32, 1, 0, 127]),
    ("RMULH", np.int32, [-(2**31), -(2**31)], 2**31 - 1),
    ("RMULH", np.uint8, [[0, 255], [0, 255]], [0, 254]),  # E12
    ("NOT", bool, [[0, 1]], [1, 0]),
    ("AND", bool, [[0, 0, 1], [0, 1, 1]], [0, 0, 1]),
    ("OR", bool, [[0, 0, 1], [0, 1, 1]], [0, 1, 1]),
    ("XOR", bool, [[0, 0, 1], [0, 1, 1]], [0, 1, 0]),
]


def test_all_sixty_modes():
    def every_mode(floats, exact):
        parameters = {mode: inspect.signature(MODES[mode][0]).parameters for mode in AT_FLOATS}
        arity = {mode: len(names.keys() - {"approximate"}) for mode, names in parameters.items()}
        return (
            {mode: ops.elemwise(mode, *floats[: arity[mode]]) for mode in AT_FLOATS},
            [ops.elemwise(row[0], *operands) for row, operands in zip(EXACT, exact, strict=True)],
        )

    assert set(MODES) == {*AT_FLOATS, *(row[0] for row in EXACT)} and len(MODES) == 60
    exact = [[np.array(x, dtype) for x in operands] for _, dtype, operands, _ in EXACT]
    at_floats, at_exact = run_once(every_mode, list(np.float32(FLOATS)), exact)
    for mode, want in AT_FLOATS.items():
        np.testing.assert_allclose(at_floats[mode], np.float32(want), 1e-5, 0, False, mode)
    for (mode, dtype, _, want), got in zip(EXACT, at_exact, strict=True):
        np.testing.assert_array_equal(got, np.array(want, dtype), mode, strict=True)


@pytest.mark.parametrize(
    "mode, first, second, want",
    [
        ("ADD", "float16", "float16", "float16"),
        ("ADD", "float16", "bfloat16", "float32"),
        ("ADD", "float16", "int8", "float32"),
        ("ADD", "bool", "int8", "float32"),
        ("ADD", "int8", "int16", "int16"),
        ("POW", "int8", "int8", "float32"),
        ("LT", "float16", "float16", "float16"),
        ("ADD", "uint8", 1, "uint8"),
        ("ADD", "float16", 1.5, "float16"),
        ("ADD", "int8", 1.5, "float32"),
    ],
)
def test_promotion(mode, first, second, want):
    operands = [jax.ShapeDtypeStruct((0,), x) if isinstance(x, str) else x for x in (first, second)]
    assert jax.eval_shape(lambda *xs: ops.elemwise(mode, *xs), *operands).dtype == want


def test_quantizing_rounds_and_saturates_as_float32_does():
    x = np.array([np.nan, -np.inf, np.inf, 2.5, -2.5], np.float32)
    wide = ops.quantize(x, "qint32", scale=1.0)
    assert wide.values.tolist() == [-(2**31), -(2**31), 2147483520, 3, -3]
    assert ops.quantize(wide, "qint4", scale=2.0).values.tolist() == [-8, -8, 7, 2, -2]
    assert ops.cast(x, np.int8).tolist() == [0, -128, 127, 2, -2]
    for scale in np.float32([0.1, 0.3, 0.7, 41.0]):
        near_halves = np.arange(0.5, 500, dtype=np.float32) * scale
        want = np.floor(np.float64(near_halves / scale) + 0.5)
        np.testing.assert_array_equal(ops.quantize(near_halves, "qint16", scale=scale).values, want)


def test_quantized_modes_work_on_the_stored_integers():
    x = ops.quantize(np.array([50.0, -1.0]), "qint8", scale=0.5)
    other = ops.quantize(np.array([50.0, -1.0]), "qint8", scale=0.25)
    results = run_once(
        lambda x, other: [
            *(ops.elemwise(mode, x) for mode in ("NEGATE", "RELU")),
            *(ops.elemwise(mode, x, 1.0) for mode in ("SUB", "MAX", "MIN")),
            ops.elemwise("ADD", x, x),
            ops.elemwise("ADD", x, other),
        ],
        x,
        other,
    )
    want = [[-100, 2], [100, 0], [98, -4], [100, 2], [2, -2], [-56, -4]]
    assert [(y.values.tolist(), y.scale) for y in results[:-1]] == [(each, 0.5) for each in want]
    assert np.isnan(ops.dequantize(results[-1])).all()
    with pytest.raises(TypeError, match=r"scale 0\.5 and qint8 at scale 0\.25"):
        ops.elemwise("ADD", x, other)


@pytest.mark.parametrize(
    "mode, x, data_type, want",
    [
        ("SUM", np.int8([100, 100]), "DEFAULT", np.int8(-56)),
        ("MEAN", np.int8([100, 101]), "DEFAULT", np.int8(100)),
        ("MEAN", np.int32([-7, 2]), "DEFAULT", np.int32(-2)),
        ("MEAN", np.int32([2**31 - 1, 2**31 - 2, 2**31 - 2]), "DEFAULT", np.int32(2**31 - 2)),
        ("SUM", np.float16([6e4, 6e4]), "FLOAT_O32xC32", np.float32(12e4)),
        ("MEAN", np.float16([6e4, 6e4]), "FLOAT_O16xC32", np.float16(6e4)),
        ("MIN", np.float32([3, 2]), "FLOAT_IO16xC32", np.float16(2)),
        ("SUM_SQR", np.float32([3]), "DEFAULT", np.float32(9)),
        ("PRODUCT", np.float32([]), "DEFAULT", np.float32(1)),
    ],
)
def test_reduction_types(mode, x, data_type, want):
    got = run_once(lambda x: ops.reduce(mode, x, axis=0, data_type=data_type), x)
    np.testing.assert_array_equal(got, want[None], strict=True)


def test_quantized_reductions_keep_the_scale():
    signed = ops.Quantized(jnp.int8([100, 100]), 0.5, 0, "qint8")
    unsigned = ops.Quantized(jnp.uint8([10, 30]), 0.5, 100, "quint8")
    total = ops.reduce("SUM", signed, shape=(), data_type="QINT_I8xO32")
    assert (total.kind, ops.dequantize(total)) == ("qint32", 100)
    assert ops.dequantize(ops.reduce("MEAN", unsigned, shape=(), data_type="QUINT_I8xO32")) == -40
    assert ops.dequantize(ops.reduce("MAX", unsigned, shape=())) == -35
