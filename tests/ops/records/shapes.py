import numpy as np
from scipy import ndimage

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, integers, normal

X = normal(2, 3, 4)
THREE = [normal(2, 3)] * 3
UNEQUAL = Rejects(Sample([normal(2), normal(3)]), ValueError, r"\[\(2,\), \(3,\)\]")
NOTHING = Rejects(Sample([]), ValueError, "at least one")


def add_at(x, places, updates):
    x = x.copy()
    np.add.at(x, places, updates)
    return x


def scatter_add_along_axis(x, indices, updates, axis=-1):
    flat_places = np.take_along_axis(np.arange(x.size).reshape(x.shape), indices, axis)
    return add_at(x.ravel(), flat_places, updates).reshape(x.shape)


def set_sparse(x, indices, updates):
    x = x.copy()
    np.put(x, indices, updates)
    return x


def bad_indices(*updates):
    return [
        Rejects(Sample(normal(3), np.array([0, -1]), *updates), IndexError, "holds -1"),
        Rejects(Sample(normal(3), np.array([0, 3]), *updates), IndexError, "holds 3"),
        Rejects(Sample(normal(3), np.array([0, 2**32]), *updates), IndexError, f"holds {2**32}"),
        Rejects(Sample(normal(3), normal(2), *updates), TypeError, "dtype float32"),
    ]


CASES = [
    OpCase(
        ops.reshape,
        np.reshape,
        samples=[Sample(X, (4, -1)), Sample(X, 24), Sample(normal(0, 2, 3), [-1, 6])],
        errors=[
            Rejects(Sample(X, (5, -1)), ValueError, r"\(2, 3, 4\).*\(5, -1\)"),
            Rejects(Sample(X, (2.0, 12)), TypeError, "must hold integers"),
        ],
    ),
    OpCase(
        ops.broadcast_to,
        np.broadcast_to,
        samples=[Sample(normal(3, 1), (2, 3, 4))],
        errors=[Rejects(Sample(X, (3, 4)), ValueError, r"\(2, 3, 4\)")],
    ),
    OpCase(
        ops.transpose,
        np.transpose,
        samples=[Sample(X, [1, -1, 0]), Sample(X)],
        errors=[
            Rejects(Sample(X, (0, 1)), ValueError, "each axis"),
            Rejects(Sample(X, (0, 1, 1)), ValueError, "twice"),
        ],
    ),
    OpCase(
        ops.reverse,
        lambda x, axis=0: np.flip(x, axis),
        samples=[Sample(X, axis=-1), Sample(X), Sample(X, axis=(0, 2))],
        errors=[Rejects(Sample(X, axis=3), ValueError, "axis=3")],
    ),
    OpCase(
        ops.slice,
        lambda x, start, end, axis=0: x.take(np.arange(x.shape[axis])[start:end], axis),
        samples=[Sample(X, 1, 3, axis=2), Sample(X, -3, -1, axis=1), Sample(X, 1, 1)],
        errors=[Rejects(Sample(X, 0, 3), IndexError, "0:3")],
    ),
    OpCase(
        ops.shift,
        lambda x, offsets, fill=0: ndimage.shift(x, offsets, order=0, cval=float(fill)),
        samples=[
            Sample(X, (0, 1, -2), fill=normal()),
            Sample(normal(3), 5, fill=7),
            Sample(normal(3, 2), [-4, 0]),
        ],
        errors=[Rejects(Sample(X, (1, 1)), ValueError, r"offsets=\(1, 1\)")],
    ),
    OpCase(
        ops.concatenate,
        np.concatenate,
        samples=[Sample([normal(2, 1), normal(2, 3)], axis=-1), Sample([X, normal(0, 3, 4), X])],
        errors=[Rejects(Sample([X, normal(2, 3)]), ValueError, r"\(2, 3\)\]"), NOTHING],
    ),
    OpCase(ops.stack, np.stack, [Sample(THREE), Sample(THREE, axis=-1)], [UNEQUAL, NOTHING]),
    OpCase(
        ops.split,
        np.split,
        samples=[Sample(X, 2, axis=-1), Sample(X, [1, 1, -1], axis=1)],
        errors=[Rejects(Sample(X, cut), ValueError, "sections=") for cut in (3, 0, (2, 1), (5,))],
    ),
    OpCase(ops.average, lambda xs: np.mean(xs, 0), [Sample(THREE)], [UNEQUAL, NOTHING]),
    OpCase(ops.maximum_of, lambda xs: np.max(xs, 0), [Sample(THREE)], [UNEQUAL, NOTHING]),
    OpCase(
        ops.select,
        lambda arrays, which: arrays[which],
        samples=[Sample(THREE, integers(high=3)), Sample(THREE, -1), Sample([X], 0)],
        errors=[Rejects(Sample(THREE, which), IndexError, f"holds {which}") for which in (3, -4)],
    ),
    OpCase(
        ops.take,
        lambda x, indices, axis=0: np.take(x, indices, axis),
        samples=[
            Sample(X, integers(2, 4, high=3), axis=1),
            Sample(X, 1),
            Sample(X, integers(0, high=1), axis=-1),
            Sample(integers(300, high=9), integers(5, high=256, dtype=np.uint8)),
        ],
        errors=bad_indices(),
    ),
    OpCase(
        ops.take_along_axis,
        lambda x, indices, axis=-1: np.take_along_axis(x, indices, axis),
        samples=[
            Sample(X, integers(2, 5, 1, high=3), axis=1),
            Sample(X, integers(2, 3, 1, high=4)),
        ],
        errors=[*bad_indices(), Rejects(Sample(X, integers(2, high=2)), ValueError, r"\(2,\)")],
    ),
    OpCase(
        ops.scatter_add,
        lambda x, indices, updates, axis=0: add_at(x, (*[slice(None)] * axis, indices), updates),
        samples=[
            Sample(X, integers(5, high=3), normal(2, 5, 4), axis=1),
            Sample(X, integers(3, high=2), normal(4)),
        ],
        errors=[*bad_indices(1.0), Rejects(Sample(X, 0, normal(5)), ValueError, r"\(5,\)")],
    ),
    OpCase(
        ops.scatter_add_along_axis,
        scatter_add_along_axis,
        samples=[Sample(X, integers(2, 5, 1, high=3), normal(2, 5, 4), axis=1)],
        errors=bad_indices(1.0),
    ),
    OpCase(
        ops.set_sparse,
        set_sparse,
        samples=[
            Sample(normal(2, 3), integers(7, high=6), normal(7)),
            Sample(X, [3, 20], normal()),
        ],
        errors=[*bad_indices(1.0), Rejects(Sample(integers(2, high=2), 0, 0.5), TypeError, "hold")],
    ),
]
