"""KANN's 179 operator cases, through the adapters that loaded networks run on."""

import json
from functools import partial

import jax
import numpy as np
import pytest

from functional_nn.kann._faults import apply_as_kann
from functional_nn.kann._graph import OPERATOR_NAMES, Flag, Node, pack_integers
from functional_nn.kann._operators import apply, apply_random
from functional_nn.kann._shapes import node_shape
from tests.kann.reference_data import FOLDER, assert_close
from tests.ops.table import run_once
from tests.support.definitions import without_kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_kernels")

CASES = json.loads((FOLDER / "ops.json").read_text())["cases"]
ARRAYS = np.load(FOLDER / "ops.npz")
FORWARD_FAULTS = [c for c in CASES if {"conv2d_top_pad", "pool_left_pad"} & set(c["faults"])]


def node_of(case):
    children = tuple(range(len(case["input_shapes"])))
    return Node(
        case["op"], children, pack_integers(case["blob"]), flags=Flag.POOLING * (len(children) > 1)
    )


def inputs_of(case):
    return [ARRAYS[f"{case['id']}/in{i}"] for i in range(len(case["input_shapes"]))]


def right_value(case, key):
    return ARRAYS.get(f"{case['id']}/right_{key}", ARRAYS[f"{case['id']}/{key}"])


def evaluate(case, *inputs):
    node, noise = node_of(case), ARRAYS.get(f"{case['id']}/noise")
    if case["params"].get("mode") == "eval":  # The switch above the node passes it by.
        return apply(Node("select", (0, 1), pack_integers([0])), [inputs[0], 0 * inputs[0]])
    if case["op"] in ("dropout", "sample_normal"):
        return apply_random(node, inputs, jax.random.key(0) if noise is None else noise)
    return apply(node, inputs)


def test_the_cases_cover_every_operator():
    assert len(CASES) == 179
    assert {case["op_code"]: case["op"] for case in CASES} == OPERATOR_NAMES


def test_shapes_are_inferred():
    for case in CASES:
        inputs = [tuple(shape) for shape in case["input_shapes"]]
        assert node_shape(node_of(case), inputs) == tuple(case["output_shape"]), case["id"]


@pytest.mark.parametrize("op", OPERATOR_NAMES.values())
def test_values_and_gradients_are_right(op):
    cases = [case for case in CASES if case["op"] == op]

    def run(all_inputs):
        results = []
        for case, inputs in zip(cases, all_inputs, strict=True):
            out, pull = jax.vjp(partial(evaluate, case), *inputs)
            results.append((out, pull(ARRAYS[f"{case['id']}/cot"])))
        return results

    for case, (out, grads) in zip(cases, run_once(run, list(map(inputs_of, cases))), strict=True):
        assert_close(out, right_value(case, "out"), case["id"])
        for i in np.flatnonzero(case["needs_grad"]):
            assert_close(grads[i], right_value(case, f"grad{i}"), f"{case['id']} grad{i}")


def test_loaded_networks_keep_the_faults_of_kanns_forward_pass():
    def run(all_inputs):
        return [
            apply_as_kann(node_of(c), x) for c, x in zip(FORWARD_FAULTS, all_inputs, strict=True)
        ]

    assert len(FORWARD_FAULTS) == 14
    for case, out in zip(
        FORWARD_FAULTS, run_once(run, list(map(inputs_of, FORWARD_FAULTS))), strict=True
    ):
        assert_close(out, ARRAYS[f"{case['id']}/out"], case["id"])
