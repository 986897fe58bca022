import numpy as np

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, integers, normal, uniform

BOUNDS = {"qint4": (-8, 7), "quint4": (0, 15), "quint8": (0, 255), "qint16": (-32768, 32767)}
BYTES = integers(2, 3, high=256, dtype=np.uint8)
QUINT8 = ops.Quantized(BYTES, uniform(low=0.1), integers(high=256), "quint8")


def dequantize(x):
    return (x.values.astype(int) - x.zero_point) * x.scale


def quantize(x, kind, scale, zero_point=0):
    levels = np.sign(x) * np.floor(abs(x / scale) + 0.5) + zero_point
    return np.clip(levels, *BOUNDS[kind]), scale, zero_point


def reduce(mode, x, axis=None, shape=None):
    if mode == "MAX":
        return x.max(axis, keepdims=True)
    return (x * x).sum((0, 2)).reshape(shape)


CASES = [
    OpCase(
        ops.cast,
        lambda x, dtype: x if dtype == np.float16 else x.astype(dtype),
        samples=[
            Sample(normal(2, 3), np.float16),
            Sample(normal(4, scale=9), np.int8),
            Sample(integers(4, high=2**32, dtype=np.uint32), np.float32),
        ],
        errors=[Rejects(Sample(normal(2), "qint8"), TypeError, "Use quantize")],
    ),
    OpCase(
        ops.quantize,
        quantize,
        samples=[
            Sample(
                normal(20, scale=5), "quint4", scale=uniform(low=0.3), zero_point=5
            ).values_only(),
            *(Sample(normal(20, scale=50), kind, scale=0.25).values_only() for kind in BOUNDS),
        ],
        errors=[
            Rejects(Sample(normal(2), "int8", scale=1.0), ValueError, "kind='int8'"),
            Rejects(Sample(normal(2), "qint8", scale=0.0), ValueError, "scale=0.0"),
            Rejects(Sample(normal(2), "qint8", scale=1, zero_point=3), ValueError, "zero_point=3"),
        ],
    ),
    OpCase(
        ops.dequantize,
        dequantize,
        samples=[Sample(QUINT8)],
        errors=[Rejects(Sample(BYTES), TypeError, "dtype uint8")],
    ),
    OpCase(
        ops.elemwise,
        lambda mode, x, y: {"MUL": np.multiply, "ATAN2": np.arctan2}[mode](x, y),
        samples=[Sample("MUL", normal(2, 3), BYTES), Sample("ATAN2", normal(3), normal(2, 1))],
        errors=[
            Rejects(Sample("PLUS", 1, 2), ValueError, "mode='PLUS'"),
            Rejects(Sample("ADD", 1), TypeError, "1 operands, but needs 2"),
            Rejects(Sample("ADD", normal(2), normal(3)), ValueError, r"\(2,\) and \(3,\)"),
            Rejects(Sample("ADD", BYTES, integers(3, high=9)), TypeError, "signedness"),
            Rejects(Sample("SHL", normal(3), BYTES), TypeError, "float32 and uint8"),
            Rejects(Sample("AND", BYTES, BYTES), TypeError, "boolean"),
            Rejects(Sample("MUL", QUINT8, 1), ValueError, "mode='MUL'"),
            Rejects(Sample("ADD", QUINT8, 1), ValueError, "kind='quint8'"),
        ],
    ),
    OpCase(
        ops.reduce,
        reduce,
        samples=[
            Sample("SUM_SQR", normal(2, 3, 4), shape=(3, 1)),
            Sample("SUM_SQR", normal(2, 3, 4), shape=[1, 1, 3, 1]),
            Sample("MAX", normal(2, 3), axis=-1),
        ],
        errors=[
            Rejects(Sample("SUM", BYTES), ValueError, "exactly one"),
            Rejects(Sample("SUM", BYTES, shape=(2,)), ValueError, r"shape=\(2,\)"),
            Rejects(Sample("SUM", QUINT8, axis=0), ValueError, "for quint8"),
            Rejects(Sample("SUM", BYTES, axis=0, data_type="QINT_I8xO32"), TypeError, "uint8"),
        ],
    ),
]
