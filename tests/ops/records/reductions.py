import numpy as np

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, integers, normal

REDUCTIONS = {
    ops.reduce_sum: np.sum,
    ops.reduce_sum_squares: lambda x, **options: np.sum(x * np.float64(x), **options),
    ops.reduce_prod: np.prod,
    ops.reduce_mean: np.mean,
    ops.reduce_max: np.max,
    ops.reduce_min: np.min,
}
BAD_AXIS = Rejects(Sample(normal(4), axis=2), ValueError, "axis=2")
EMPTY = Rejects(Sample(normal(2, 0), axis=1), ValueError, r"\(2, 0\), which is empty")


def reduction(op, reference, allows_empty):
    samples = [Sample(normal(2, 3), axis=-1), Sample(normal(3, 2, 2), axis=(2, 0), keepdims=True)]
    samples += [Sample(normal(0, 2), axis=1), Sample(normal(2, 0) if allows_empty else normal(5))]
    if allows_empty:
        samples.append(Sample(np.array([200, 100], np.uint8)))
    return OpCase(op, reference, samples, [BAD_AXIS] if allows_empty else [BAD_AXIS, EMPTY])


CASES = [
    *(reduction(*pair, allows_empty=row < 3) for row, pair in enumerate(REDUCTIONS.items())),
    OpCase(
        ops.argmax,
        lambda x, axis=-1, keepdims=False: np.argmax(x, axis, keepdims=keepdims),
        samples=[
            Sample(integers(4, 6, high=3)),
            Sample(np.array([[1], [np.nan], [np.nan]], np.float32), axis=0, keepdims=True),
        ],
        errors=[BAD_AXIS, EMPTY],
    ),
    OpCase(
        ops.l2_norm,
        lambda x: np.linalg.norm(x.ravel()),
        samples=[Sample(normal(3, 4)), Sample(normal(0))]
        + [Sample(normal(5, scale=scale)).values_only() for scale in (1e-30, 3e37)],
        errors=[Rejects(Sample(integers(2, high=3)), TypeError, "dtype int32")],
    ),
    OpCase(
        ops.has_nan_or_inf,
        lambda xs: [any(test(x).any() for x in xs) for test in (np.isnan, np.isinf)],
        samples=[
            Sample([normal(3), np.array([1, bad], np.float32), integers(2, high=3)])
            for bad in (np.nan, -np.inf, 0)
        ],
        errors=[Rejects(Sample(np.zeros(1, np.complex64)), TypeError, "dtype complex64")],
    ),
]
