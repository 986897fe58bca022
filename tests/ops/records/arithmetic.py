import numpy as np
from scipy import special

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, booleans, integers, normal, uniform

ANY = normal(2, 3, 4, scale=2)
ROW = normal(4, scale=2)
COLUMN = normal(3, 1)
POSITIVE = uniform(3, 4, low=0.2, high=3)
UNIT = uniform(3, 4, low=-0.9, high=0.9)
BYTES = integers(3, 4, low=-128, high=128, dtype=np.int8)
TIES = integers(3, 4, high=3)


def all_of(dtype):
    limits = np.iinfo(dtype)
    return integers(200, low=limits.min, high=limits.max + 1, dtype=dtype)


def rounding_multiply_high(x, y):
    bits = np.iinfo(x.dtype).max.bit_length()
    exact = (x.astype(object) * y.astype(object) + 2 ** (bits - 1)) >> bits
    return np.minimum(exact, np.iinfo(x.dtype).max).astype(x.dtype)


def record(op, reference, *samples):
    wrong = [np.zeros(2, np.complex64)] * len(samples[0])
    errors = [Rejects(Sample(*wrong), TypeError, "dtype complex64")]
    if len(wrong) > 1:
        clash = Sample(*samples[0][:-1], samples[0][0].draw(np.random.default_rng(0)).ravel())
        errors.append(Rejects(clash, ValueError, "do not broadcast"))
    return OpCase(op, reference, [Sample(*operands) for operands in samples], errors)


CASES = [
    record(ops.negative, np.negative, [ANY], [BYTES]),
    record(ops.absolute, np.abs, [ANY], [BYTES]),
    record(ops.square, np.square, [ANY]),
    record(ops.one_minus, lambda x: 1 - x, [ANY]),
    record(ops.add, np.add, [ANY, COLUMN], [BYTES, BYTES], [normal(0, 4), ROW], [ANY, 2]),
    record(ops.subtract, np.subtract, [ANY, COLUMN]),
    record(
        ops.multiply,
        np.multiply,
        [POSITIVE, ROW],
        [COLUMN, ROW],
        [normal(5, dtype=np.float16), 0.5],
    ),
    record(ops.divide, np.divide, [ANY, POSITIVE]),
    record(ops.floor_divide, np.floor_divide, [ANY, POSITIVE], [BYTES, 3]),
    record(ops.fmod, np.fmod, [ANY, POSITIVE], [BYTES, -3]),
    record(ops.power, np.power, [POSITIVE, ROW], [ANY, 3]),
    record(ops.maximum, np.maximum, [ANY, ROW]),
    record(ops.minimum, np.minimum, [ANY, ROW]),
    record(ops.clip, np.clip, [ANY, COLUMN, ROW], [ANY, -1, 1]),
    record(ops.normalize, lambda x, mean, std: (x - mean) / std, [ANY, ROW, POSITIVE]),
    record(ops.multiply_add, lambda x, y, z: x * y + z, [ANY, ROW, COLUMN]),
    record(ops.add_products, lambda x, y, z, w: x * y + z * w, [ANY, ROW, COLUMN, ROW]),
    record(ops.where_less_equal, lambda x, y, z: np.where(x <= y, z, 0), [ANY, ROW, COLUMN]),
    record(ops.less, np.less, [TIES, TIES]),
    record(ops.less_equal, np.less_equal, [TIES, TIES]),
    record(ops.equal, np.equal, [TIES, TIES]),
    record(ops.logical_not, np.logical_not, [booleans(3, 4)]),
    record(ops.logical_and, np.logical_and, [booleans(3, 4), booleans(4)]),
    record(ops.logical_or, np.logical_or, [booleans(3, 4), booleans(4)]),
    record(ops.logical_xor, np.logical_xor, [booleans(3, 4), booleans(4)]),
    record(ops.left_shift, np.left_shift, [BYTES, integers(4, high=8, dtype=np.int8)]),
    record(ops.right_shift, np.right_shift, [BYTES, BYTES], [BYTES, 3], [all_of(np.uint8), 3]),
    record(
        ops.rounding_multiply_high,
        rounding_multiply_high,
        [BYTES, BYTES],
        [np.arange(-128, 128, dtype=np.int8)[:, None], np.arange(-128, 128, dtype=np.int8)],
        *([all_of(dtype), all_of(dtype)] for dtype in (np.uint8, np.int16, np.int32)),
    ),
    record(ops.sqrt, np.sqrt, [POSITIVE]),
    record(ops.exp, np.exp, [ANY]),
    record(ops.expm1, np.expm1, [ANY], [normal(4, scale=1e-6)]),
    record(ops.log, np.log, [POSITIVE]),
    record(ops.log1p, np.log1p, [UNIT], [normal(4, scale=1e-6)]),
    record(ops.logaddexp, np.logaddexp, [ANY, ROW], [normal(4, mean=500), normal(4, mean=500)]),
    record(ops.sin, np.sin, [ANY]),
    record(ops.cos, np.cos, [ANY]),
    record(ops.asin, np.arcsin, [UNIT]),
    record(ops.acos, np.arccos, [UNIT]),
    record(ops.atan2, np.arctan2, [ANY, ROW]),
    record(ops.erf, special.erf, [ANY]),
    record(ops.erfc, special.erfc, [ANY]),
    record(ops.erfinv, special.erfinv, [UNIT]),
    record(ops.erfcinv, special.erfcinv, [uniform(3, 4, low=0.05, high=1.95)]),
    record(ops.ceil, np.ceil, [ANY]),
    record(ops.floor, np.floor, [ANY]),
    record(ops.round, lambda x: np.sign(x) * np.floor(abs(x) + 0.5), [ANY]),
    OpCase(
        ops.constant_power,
        lambda x, exponent: x**exponent,
        samples=[Sample(POSITIVE, exponent=-1.5)]
        + [Sample(ANY, exponent=exponent) for exponent in (0, 1, 3.0, -2, 11)],
        errors=[Rejects(Sample(ANY, exponent="2"), TypeError, "exponent='2'")],
    ),
    OpCase(
        ops.add_update,
        lambda dest, delta, alpha=1, beta=1, bias=0, disable=False: np.where(
            disable, dest, alpha * dest + beta * delta + bias
        ),
        samples=[
            Sample(ANY, ROW, alpha=normal(), beta=normal(), bias=normal(), disable=np.array(False)),
            Sample(ANY, ROW, alpha=normal(), disable=np.array(True)),
            Sample(ANY, ROW, alpha=np.zeros((), np.float32)),
            Sample(np.array([2**30 + 1]), np.array([2])),
        ],
        errors=[
            Rejects(Sample(ROW, ANY), ValueError, r"delta has shape \(2, 3, 4\)"),
            Rejects(Sample(ROW, ROW, alpha=ROW), ValueError, r"alpha has shape \(4,\)"),
        ],
    ),
]
