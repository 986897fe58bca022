import numpy as np

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, normal


def oriented(columns):
    largest = np.take_along_axis(columns, abs(columns).argmax(-2, keepdims=True), -2)
    return columns * np.sign(largest)


def eigh(matrix):
    values, vectors = np.linalg.eigh((matrix + matrix.mT) / 2)
    return values, oriented(vectors)


def pca(x, components, center=True):
    mean = x.mean(0) * center
    _, singular_values, directions = np.linalg.svd(x - mean)
    return oriented(directions.T).T[:components], singular_values[:components] ** 2 / len(x), mean


CASES = [
    OpCase(
        ops.eigh,
        eigh,
        samples=[Sample(normal(3, 3)), Sample(normal(2, 4, 4))],
        errors=[Rejects(Sample(normal(2, 3)), ValueError, r"\(2, 3\)")],
    ),
    OpCase(
        ops.pca,
        pca,
        samples=[
            Sample(normal(6, 3, mean=2), components=2),
            Sample(normal(2, 4, mean=2), components=1, center=False),
        ],
        errors=[Rejects(Sample(normal(6, 3), components=4), ValueError, "components=4")],
    ),
]
