"""Values from the test suites of Marian, ccv and Lantern, where that file is at hand."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from functional_nn import ops
from tests.ops.table import run_once

PATH = Path(__file__).parents[3] / "shared/reference/upstream_cases.json"
CASES = json.loads(PATH.read_text()) if PATH.exists() else []


def reduce(x, mode, **options):
    if mode == "var":
        return ops.reduce_mean(ops.square(x - ops.reduce_mean(x, **options)), **options)
    if mode == "logsumexp":
        return ops.log(ops.reduce_sum(ops.exp(x), **options))
    return getattr(ops, f"reduce_{mode}")(x, **options)


def channels_first(op, x, *args, **options):
    y = op(x.reshape(-1, *x.shape[-3:]).transpose(0, 2, 3, 1), *args, **options)
    return y.transpose(0, 3, 1, 2) if x.ndim == 4 else y[0].transpose(2, 0, 1)


def pooling(op):
    return lambda x, window, strides, layout: channels_first(op, x, window, stride=strides)


ADAPTERS = {
    "reduce": reduce,
    "concat": lambda axis, **xs: ops.concatenate([xs[name] for name in sorted(xs)], axis=axis),
    "gemm": lambda a, w, transpose_a, transpose_w, bias=None: ops.gemm(
        a, w, bias, transpose_a=transpose_a, transpose_b=transpose_w
    ),
    "conv2d": lambda x, w, bias, strides, padding, **layouts: channels_first(
        ops.conv2d, x, w.transpose(2, 3, 1, 0), bias, stride=strides, padding=padding
    ),
    "max_pool2d": pooling(ops.max_pool2d),
    "avg_pool2d": pooling(ops.avg_pool2d),
    "matmul": ops.dot,
    "sub": lambda a, b: ops.subtract(a, b),
    "mul": lambda a, b: ops.multiply(a, b),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_upstream_case(case):
    op = ADAPTERS.get(case["op"]) or getattr(ops, case["op"])
    inputs = {
        name: np.array(values, np.int32 if name in ("indices", "labels") else np.float32)
        for name, values in case["inputs"].items()
    }

    def program(inputs):
        value, pullback = jax.vjp(lambda inputs: op(**inputs, **case["params"]), inputs)
        cotangent = np.array(case.get("cotangent", np.zeros(value.shape)), np.float32)
        (gradients,) = pullback(cotangent)
        return value, {name: gradients[name] for name in case.get("expected_grads", ())}

    value, gradients = run_once(program, inputs)
    pairs = [(gradients[name], want) for name, want in case.get("expected_grads", {}).items()]
    pairs += [] if case["expected"] is None else [(value, case["expected"])]
    assert pairs
    for got, want in pairs:
        np.testing.assert_allclose(got, np.float32(want), rtol=0, atol=case["atol"], strict=True)
