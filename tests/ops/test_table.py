"""Checks every record in ``records/``. Select an operator or a family with ``-k NAME``."""

import inspect
import re
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import PartitionSpec as P

from functional_nn import ops
from tests.ops.table import families, run_once
from tests.support.definitions import forced_kernels
from tests.support.guards import guarded_kernels

CASES = {f"{family}-{case.name}": case for family, cases in families().items() for case in cases}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# What may carry a tangent outside an operator's rule: calls, loops, casts, masks and rearrangement.
PLUMBING = {
    *("jit", "closed_call", "scan", "cond", "add_any", "convert_element_type", "copy"),
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev"),
    *("slice", "split", "concatenate", "stack", "unstack", "select_n"),
}


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def replaced(values, changes):
    return [changes.get(position, value) for position, value in enumerate(values)]


def stacked(first, second):
    return (np if isinstance(first, np.ndarray) else jnp).stack([first, second])


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from primitives(inner)


class Trial:
    """One sample, drawn: the programs to run on it, and the float64 checks of their results."""

    def __init__(self, case, index):
        self.case, self.sample = case, case.samples[index]
        self.label = f"{case.name}, sample {index}"
        rng = np.random.default_rng([zlib.crc32(case.name.encode()), index])
        self.operands, self.others = self.sample.operands(rng), self.sample.operands(rng)
        types = jax.eval_shape(self.call, self.operands)
        self.outputs = [i for i, output in enumerate(types) if is_float(output)]
        smooth = self.sample.smooth and self.outputs
        self.inputs = [i for i, x in enumerate(self.operands) if smooth and is_float(x)]
        self.directions = {i: self.noise(rng, self.operands[i]) for i in self.inputs}
        self.cotangents = [self.noise(rng, types[i]) for i in self.outputs]
        floats = [x for x in (*self.operands, *types) if is_float(x)]
        self.rounding = max((4 * float(jnp.finfo(x.dtype).eps) for x in floats), default=0)

    @staticmethod
    def noise(rng, like):
        return np.asarray(rng.normal(size=like.shape), like.dtype)

    def call(self, operands):
        return jax.tree.leaves(self.sample.call(self.case.op, operands))

    def has_kernels(self):
        traced = jax.make_jaxpr(self.value_and_gradients)(self.operands)
        return "kernel_or_xla" in primitives(traced.jaxpr)

    def as_function(self, call, operands):
        """``call`` from the floating-point operands to the floating-point results, and a point."""

        def function(point):
            results = call(replaced(operands, point))
            return [results[i] for i in self.outputs], results

        return function, {i: operands[i] for i in self.inputs}

    def value_and_gradients(self, operands):
        if not self.inputs:
            return self.call(operands), {}
        function, point = self.as_function(self.call, operands)
        _, pullback, results = jax.vjp(function, point, has_aux=True)
        return results, pullback(self.cotangents)[0]

    def tangents_and_curvature(self, operands):
        def both(point):
            return self.value_and_gradients(replaced(operands, point))

        point = {i: operands[i] for i in self.inputs}
        return jax.jvp(both, (point,), (self.directions,))[1]

    def batched(self, operands, pairs):
        """``vmap`` over each operand alone. The first one's batch has gradients too."""
        functions = [self.value_and_gradients] + [lambda xs: (self.call(xs), {})] * len(pairs)
        return [
            jax.vmap(lambda x, i=i: functions[i](replaced(operands, {i: x})))(pair)
            for i, pair in enumerate(pairs)
        ]

    def scanned(self, pairs):
        def loop(pairs):
            return jax.lax.scan(lambda _, operands: (None, self.call(operands)), None, pairs)[1]

        if not self.inputs:
            return loop(pairs), {}
        _, pullback, results = jax.vjp(*self.as_function(loop, pairs), has_aux=True)
        return results, pullback([stacked(dy, dy) for dy in self.cotangents])[0]

    def reference(self, operands, step=0.0, inputs=()):
        wide = [np.asarray(x, np.float64) if is_float(x) else x for x in operands]
        moved = {i: wide[i] + step * self.directions[i].astype(np.float64) for i in inputs}
        with np.errstate(all="ignore"):
            results = self.sample.call(self.case.reference, replaced(wide, moved))
        return [np.asarray(result) for result in jax.tree.leaves(results)]

    def differences(self, operands, inputs, stencil):
        """A finite difference of each floating-point result, zero where that is not finite."""
        points = [(weight, self.reference(operands, step, inputs)) for step, weight in stencil]
        with np.errstate(invalid="ignore"):
            sums = [sum(weight * results[i] for weight, results in points) for i in self.outputs]
        return [np.where(np.isfinite(each), each, 0) for each in sums]

    def slopes(self, operands, inputs):
        return self.differences(operands, inputs, [(1e-6, 0.5e6), (-1e-6, -0.5e6)])

    def tolerance(self, order):
        return max(self.case.tolerance * 10**order, self.rounding * 2**order)

    def check_arrays(self, what, got, want, order=0):
        assert len(got) == len(want), f"{self.label}: {what}"
        for have, need in zip(got, want, strict=True):
            message = f"{self.label}: {what}"
            assert have.shape == need.shape, message
            if is_float(have):
                need = need.astype(np.float64)
                scale = np.abs(need[np.isfinite(need)]).max(initial=0.01 * order)
                bound = self.tolerance(order) * scale
                np.testing.assert_allclose(np.float64(have), need, 0, bound, err_msg=message)
            else:
                np.testing.assert_array_equal(have, need, message)

    def check_projection(self, what, gradients, differences, order):
        """The gradients along the directions must equal the differences along the cotangents."""
        got = [np.float64(gradients[i]) * np.float64(self.directions[i]) for i in gradients]
        want = [np.float64(dy) * d for dy, d in zip(self.cotangents, differences, strict=True)]
        scale = 0.01 * order**4 + sum(np.linalg.norm(terms.ravel()) for terms in want)
        totals = (sum(terms.sum() for terms in side) for side in (got, want))
        bound = self.tolerance(order) * scale
        np.testing.assert_allclose(*totals, 0, bound, False, f"{self.label}: {what}")

    def check(self, what, operands, results, gradients):
        self.check_arrays(f"value {what}", results, self.reference(operands))
        for i, gradient in gradients.items():
            assert (gradient.shape, gradient.dtype) == (operands[i].shape, operands[i].dtype)
            label = f"gradient of operand {i} {what}"
            self.check_projection(label, {i: gradient}, self.slopes(operands, [i]), 1)

    def check_pair(self, what, first, second, outcome):
        for row, operands in enumerate((first, second)):
            self.check(what, operands, *jax.tree.map(lambda x, row=row: x[row], outcome))

    def check_forward_mode(self, tangents, curvature):
        tangents = [tangents[i] for i in self.outputs]
        self.check_arrays("jvp", tangents, self.slopes(self.operands, self.inputs), 1)
        stencil = [(2e-5, 0.25e10), (0, -0.5e10), (-2e-5, 0.25e10)]
        second = self.differences(self.operands, self.inputs, stencil)
        self.check_projection("second derivative", curvature, second, 2)

    def check_types_in_shard_map(self, pairs):
        """Traces the gradients with the first operand varying over shards, the rest replicated."""

        def shard(firsts, rest):
            function, point = self.as_function(self.call, [firsts[0], *rest])
            results, pullback, _ = jax.vjp(function, point, has_aux=True)
            return jax.tree.map(lambda dx: dx[None], pullback(results))

        mesh = jax.sharding.Mesh(jax.devices()[:1], ("batch",))
        mapped = jax.shard_map(shard, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
        jax.eval_shape(mapped, pairs[0], self.operands[1:])

    def check_rule_is_used(self):
        def linear_part(operands):
            function, point = self.as_function(self.call, operands)
            linear = jax.linearize(function, point, has_aux=True)[1]
            used.update(primitives(jax.make_jaxpr(linear)(point).jaxpr))

        used = set()
        jax.eval_shape(linear_part, self.operands)
        assert used - PLUMBING == {"pushforward"}, f"{self.label}: grad bypasses the rule"


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


@each_case
def test_values_and_derivatives(case):
    check_every_way([Trial(case, index) for index in range(len(case.samples))])


@pytest.mark.slow
@each_case
def test_the_same_on_forced_kernels(case):
    """The samples are small, so most would never reach a kernel."""
    first = Trial(case, 0)
    if first.has_kernels():
        with forced_kernels(), guarded_kernels() as names:
            check_every_way([first], eager=False)
        assert names


@each_case
def test_forced_kernels_under_vmap_jvp_and_scan(case):
    """One program through all three, which is as much as a quick test can afford to compile."""
    trial = Trial(case, 0)
    if not trial.has_kernels():
        return
    second = replaced(trial.operands, {0: trial.others[0]})

    def step(_, firsts):
        def tangents(first):
            function, point = trial.as_function(trial.call, [first, *trial.operands[1:]])
            _, tangents, results = jax.jvp(function, (point,), (trial.directions,), has_aux=True)
            return results, tangents

        return None, jax.vmap(tangents)(firsts)

    firsts = stacked(trial.operands[0], second[0])[None]
    with forced_kernels(), guarded_kernels():
        outcome = run_once(lambda xs: jax.lax.scan(step, None, xs)[1], firsts)
    for row, operands in enumerate((trial.operands, second)):
        results, tangents = jax.tree.map(lambda x, row=row: np.asarray(x)[0, row], outcome)
        trial.check("on kernels", operands, results, {})
        trial.check_arrays("jvp on kernels", tangents, trial.slopes(operands, trial.inputs), 1)


def check_every_way(trials, eager=True):
    first = trials[0]
    pairs = list(map(stacked, first.operands, first.others))

    def program(operands, pairs):
        return (
            [trial.value_and_gradients(xs) for trial, xs in zip(trials, operands, strict=True)],
            first.inputs and first.tangents_and_curvature(operands[0]),
            first.batched(operands[0], pairs),
            pairs and first.scanned(pairs),
        )

    outcome = run_once(program, [trial.operands for trial in trials], pairs)
    plain, forward_mode, batched, scanned = jax.device_get(outcome)
    for trial, results in zip(trials, plain, strict=True):
        trial.check("under jit", trial.operands, *results)
    if eager:
        first.check("in eager mode", first.operands, jax.device_get(first.call(first.operands)), {})
    for i, results in enumerate(batched):
        changed = replaced(first.operands, {i: first.others[i]})
        first.check_pair(f"under vmap over operand {i}", first.operands, changed, results)
    if scanned:
        first.check_pair("under scan", first.operands, first.others, scanned)
    if forward_mode:
        first.check_forward_mode(*forward_mode)
        first.check_rule_is_used()
        first.check_types_in_shard_map(pairs)


@each_case
def test_errors_name_the_operator(case):
    assert case.errors
    for bad in case.errors:
        call = partial(bad.sample.call, case.op, bad.sample.operands(np.random.default_rng(0)))
        with pytest.raises(bad.error, match=bad.match or None) as raised:
            call()
        assert re.search(rf"\b{case.name}\b", str(raised.value))


@each_case
def test_an_operand_that_is_no_array_is_refused_by_name(case):
    sample = case.samples[0]
    operands = sample.operands(np.random.default_rng(0))
    for position in range(len(operands)):
        with pytest.raises(TypeError, match=rf"^{case.name}\b"):
            sample.call(case.op, replaced(operands, {position: "text"}))


def test_every_public_operator_has_a_record():
    public = {name for name in ops.__all__ if not inspect.isclass(getattr(ops, name))}
    recorded = {case.op for case in CASES.values()}
    assert not {name for name in public if getattr(ops, name) not in recorded}
