import numpy as np

from functional_nn import ops
from tests.ops.table import Draw, OpCase, Rejects, Sample, booleans, integers, normal, uniform

# The functions passed in work on NumPy and JAX arrays alike.


def while_loop(condition, body, state, *, max_steps):
    while condition(state):
        state = body(state)
    return state


def fori_loop(count, body, state, *, max_steps=None):
    for index in range(count):
        state = body(index, state)
    return state


def fold_right(combine, state, xs, length=None):
    for x in xs[:length][::-1]:
        state = combine(x, state)
    return state


def fold_tree(combine, empty, left, right, xs, *, leaf=None, width=None, vectorized=False):
    def visit(node):
        if node < 0:
            return empty
        if leaf and left[node] < 0 and right[node] < 0:
            return leaf(xs[node])
        return combine(visit(left[node]), visit(right[node]), xs[node])

    if left.ndim > 1:
        rows = zip(left, right, xs, strict=True)
        return np.stack([fold_tree(combine, empty, *row, leaf=leaf) for row in rows])
    return np.stack([visit(node) for node in range(len(left))])


def merge(left, right, x):
    return left * x - 0.5 * right * (1 + left)


def grow(state):
    return {"x": state["x"] * (1.1 + 0.1 * state["x"]), "steps": state["steps"] + 1}


def pick(*choices):
    return Draw(lambda rng: np.array(choices[rng.integers(len(choices))]))


LEFT = pick([1, -1, 3, -1, -1, -1], [3, -1, 1, -1, -1, -1], [2, -1, -1, -1, 3, -1])
RIGHT = np.array([5, -1, 4, -1, -1, -1])
START = {"x": uniform(low=0.5, high=1), "steps": integers(high=3)}

CASES = [
    OpCase(
        ops.cond,
        lambda predicate, if_true, if_false, *args: (if_true if predicate else if_false)(*args),
        samples=[
            Sample(flag, lambda x, y: x * y * y, lambda x, y: x * x - y, normal(3), normal(3))
            for flag in (booleans(), True, False)
        ],
        errors=[
            Rejects(Sample(booleans(2), abs, abs, 1.0), TypeError, r"bool\[2\]"),
            Rejects(Sample(True, abs, np.sum, normal(2)), TypeError, r"float32\[2\]"),
        ],
    ),
    OpCase(
        ops.while_loop,
        while_loop,
        samples=[
            Sample(lambda state: state["x"] < 2, grow, START, max_steps=20),
            Sample(lambda state: state["x"] < 0, grow, START, max_steps=0),
        ],
        errors=[
            Rejects(Sample(lambda x: x > 0, abs, 1.0, max_steps=0), ValueError, "still holds"),
            Rejects(Sample(abs, abs, normal(), max_steps=3), TypeError, "one boolean"),
            Rejects(Sample(lambda x: x > 0, abs, 1.0, max_steps=-1), ValueError, "max_steps=-1"),
            Rejects(
                Sample(lambda x: x > 0, lambda x: (x, x), 1.0, max_steps=1), TypeError, "match"
            ),
        ],
    ),
    OpCase(
        ops.fori_loop,
        fori_loop,
        samples=[
            Sample(3, lambda i, x: x * x / (i + 1), normal(2)),
            Sample(integers(low=2, high=5), lambda i, x: x * x / (i + 1), normal(2), max_steps=4),
        ],
        errors=[
            Rejects(Sample(-1, max, 1.0), ValueError, "count=-1"),
            Rejects(Sample(5, max, 1.0, max_steps=4), IndexError, "holds 5"),
        ],
    ),
    OpCase(
        ops.fold_right,
        fold_right,
        samples=[
            Sample(lambda x, s: x - s * s, normal(2), normal(4, 2), integers(low=1, high=4)),
            Sample(lambda x, s: x - s * s, normal(2), normal(3, 2)),
            Sample(lambda x, s: x - s * s, normal(2), normal(0, 2)),
        ],
        errors=[
            Rejects(Sample(max, 0.0, normal(3), 4), IndexError, "holds 4"),
            Rejects(Sample(max, 0.0, [normal(3), normal(2)]), ValueError, r"shape \(2,\)"),
        ],
    ),
    OpCase(
        ops.fold_tree,
        fold_tree,
        samples=[
            Sample(merge, normal(2), LEFT, RIGHT, normal(6, 2), width=2),
            Sample(
                merge,
                normal(2),
                np.array([[-1, -1, 0, 2], [1, -1, -1, -1]]),
                np.array([[-1, -1, 1, -1], [2, -1, 3, -1]]),
                normal(2, 4, 2),
                leaf=lambda x: x * x,
                width=3,
                vectorized=True,
            ),
        ],
        errors=[
            Rejects(
                Sample(merge, 0.0, np.array([2, -1]), np.array([-1, -1])), IndexError, "child 2"
            ),
            Rejects(Sample(merge, 0.0, np.array([1, -1]), np.array([1, -1])), ValueError, "once"),
            Rejects(Sample(merge, 0.0, np.array([1, 0]), np.array([-1, -1])), ValueError, "own"),
            Rejects(Sample(merge, 0.0, LEFT, RIGHT, normal(5)), ValueError, r"shape \(5,\)"),
        ],
    ),
]
