"""Finds ``softmax(scale * q @ k.T + bias, under a mask) @ v`` in a jaxpr, however it is laid out.

The search goes back from the second product. It labels each axis on the way with the axis of the
weights that it becomes, so that transposes and reshapes do not matter.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from functional_nn.ops import dot_product_attention
from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._graph import Equation
from functional_nn.rewrite._products import precision_of
from functional_nn.rewrite._search import (
    Labels,
    NoMatchError,
    Placed,
    Search,
    are_floats,
    placed,
    require,
)

_LEAST_WEIGHTS = 4096
_JAXS_RULE = f"_softmax_jvp at {os.path.dirname(jax.__file__)}"
_HIDDEN = -1e9  # A score this low has no weight beside any ordinary one.


def _free_axes(product: Equation, side: int) -> list[int]:
    summed, batch = (pair[side] for pair in product.params["dimension_numbers"])
    return [i for i in range(product.invars[side].aval.ndim) if i not in (*summed, *batch)]


def _factor(product: Equation, side: int, batch: Labels, free: Labels, summed: Hashable) -> Placed:
    """One operand of a product, given the labels of its three kinds of axis."""
    summed_axes, batch_axes = (pair[side] for pair in product.params["dimension_numbers"])
    require(len(summed_axes) == 1)
    axes = *batch_axes, *_free_axes(product, side), *summed_axes
    labels = dict(zip(axes, (*batch, *free, summed), strict=True))
    return placed(product.invars[side], [labels[axis] for axis in sorted(labels)])


@dataclasses.dataclass
class _Attention:
    """One attention, whose operands' labels are grouped into the axes that our operator has."""

    query: Placed
    key: Placed
    value: Placed
    result: Placed
    sizes: dict[Hashable, int]
    batch: list[Hashable]
    time: list[Hashable]
    heads: list[Hashable]
    group: list[Hashable]
    scale: float
    precision: str
    bias: Placed | None = None
    masks: list[Placed] = dataclasses.field(default_factory=list)
    causal: bool = False
    hidden_score: float = -math.inf

    def arranged(self, x: Any, labels: Labels, *groups: Sequence[Hashable]) -> Array:
        """``x`` with one axis for each group of labels, of size 1 if it has none of them."""
        own = [label for label in labels if label is not None]
        order = [label for group in groups for label in group]
        x = jnp.reshape(x, [self.sizes[label] for label in own])
        x = x.transpose([own.index(label) for label in order if label in own])
        x = x.reshape([self.sizes[label] if label in own else 1 for label in order])
        full = [[self.sizes[label] if {*own} & {*g} else 1 for label in g] for g in groups]
        x = jnp.broadcast_to(x, [size for sizes in full for size in sizes])
        return x.reshape([math.prod(sizes) for sizes in full])

    def operands(self) -> list[Placed]:
        return [self.query, self.key, self.value, *self.masks, *filter(None, [self.bias])]

    def compute(self, values: dict[Any, Any]) -> list[Array]:
        def read(x: Placed, *groups: Sequence[Hashable]) -> Array:
            return self.arranged(jaxprs.read(values, [x.atom])[0], x.labels, *groups)

        heads = [*self.heads, *self.group]
        q = read(self.query, self.batch, self.time, heads, ["depth"])
        k = read(self.key, self.batch, ["key"], self.heads, ["depth"])
        v = read(self.value, self.batch, ["key"], self.heads, ["value"])
        scores = self.batch, heads, self.time, ["key"]
        bias = self.bias and read(self.bias, *scores)
        mask = None
        for each in self.masks:
            mask = read(each, *scores) if mask is None else mask & read(each, *scores)
        options: dict[str, Any] = {"scale": self.scale, "precision": self.precision}
        y = dot_product_attention(q, k, v, bias=bias, mask=mask, causal=self.causal, **options)
        y = self._with_edge_cases(y, v, mask, bias).astype(self.result.atom.aval.dtype)
        labels = (*self.batch, *self.time, *heads, "value")
        y = self.arranged(
            y, labels, *([label] for label in self.result.labels if label is not None)
        )
        return [y.reshape(self.result.atom.aval.shape)]

    def _with_edge_cases(self, y: Array, v: Array, mask: Any, bias: Any) -> Array:
        """Our operator gives zeros where a query sees no key. The user's softmax does not.

        It weighs all values alike, or gives NaN if all scores are ``-inf``. And its weights of 0
        do not hide a value that is NaN.
        """
        if mask is None and bias is None and not self.causal:
            return y
        mean = jnp.repeat(v.mean(1, jnp.float32, keepdims=True), y.shape[2] // v.shape[2], 2)
        if bias is not None and self.hidden_score == -math.inf:
            mask = (bias != -math.inf) if mask is None else mask & (bias != -math.inf)
        if mask is None:
            return y + 0 * lax.stop_gradient(mean)
        if self.causal:
            mask &= jnp.tri(y.shape[1], v.shape[1], dtype=bool)
        share = jnp.where(mask.any(-1), 0, math.nan if self.hidden_score == -math.inf else 1.0)
        return y + share.swapaxes(1, 2)[..., None].astype(mean.dtype) * mean


def _softmax_input(search: Search, weights: Placed) -> Placed:
    weights = search.bare(weights)
    if call := search.maker(weights.atom, "custom_jvp_call"):
        # JAX's own softmax may have a rule. One of the user's could say anything.
        require(call.params["jvp_jaxpr_fun"].debug_info.func_src_info.startswith(_JAXS_RULE))
        inputs = jaxprs.variables(call.invars)
        alone = jaxprs.part(jaxprs.opened(jaxprs.body(call)), [call], inputs, call.outvars)
        body = jaxprs.retraced(alone, jaxprs.inlining())
        scores = _softmax_input(Search(body), Placed(body.jaxpr.outvars[0], weights.labels))
        outer = dict(zip(body.jaxpr.invars, inputs, strict=True))
        return search.bare(Placed(require(outer.get(scores.atom)), scores.labels))
    numerator, total = require(search.operands(weights, "div"))
    require(search.reduced(total, "reduce_sum", "key") == numerator)
    (shifted,) = require(search.operands(numerator, "exp"))
    scores, peak = require(search.operands(shifted, "sub"))
    peak = search.bare(peak, "stop_gradient")
    if pair := search.operands(peak, "max"):
        require(search.number(pair[0]) == -math.inf)
        peak = pair[1]
    require(search.reduced(peak, "reduce_max", "key") == scores)
    return scores


def _match(search: Search, second: Equation, side: int, narrow: bool) -> _Attention:
    """The attention that ends in the product ``second``, whose operand ``side`` is the weights."""
    shape, shared = second.invars[side].aval.shape, len(second.params["dimension_numbers"][1][0])
    require(all(isinstance(n, int) for n in shape) and math.prod(shape) >= _LEAST_WEIGHTS)
    batch, free = tuple(range(shared)), tuple(range(shared, len(shape) - 1))
    weights = _factor(second, side, batch, free, "key")
    require(len(_free_axes(second, 1 - side)) == 1)
    value = _factor(second, 1 - side, batch, ("value",), "key")
    result = placed(second.outvars[0], batch + (("value", *free) if side else (*free, "value")))

    scores, hidden_score, bias = _softmax_input(search, weights), -math.inf, None
    masks: list[Placed] = []
    while choice := search.operands(scores, "select_n"):
        require(len(choice) == 3 and choice[0].atom.aval.dtype == bool)
        fill = require(search.number(choice[1]))
        require(fill <= _HIDDEN and (not masks or fill == hidden_score))
        scores, masks, hidden_score = choice[2], masks + search.conditions(choice[0]), fill
    if terms := search.operands(scores, "add"):
        is_first = search.maker(search.unscaled(terms[0])[0].atom, "dot_general")
        scores, bias = terms if is_first else terms[::-1]
    scores, scale = search.unscaled(scores)

    first = require(search.maker(scores.atom, "dot_general"))
    count = len(first.params["dimension_numbers"][1][0])
    cut = count + len(_free_axes(first, 0))
    sides = scores.labels[count:cut], scores.labels[cut:]
    pair = [_factor(first, i, scores.labels[:count], sides[i], "depth") for i in (0, 1)]
    query, key = pair if "key" in sides[1] else pair[::-1]
    require({*key.labels, None} - {"depth"} == {*value.labels, None} - {"value"})
    require({*query.labels, None} - {"depth"} == {*weights.labels, None} - {"key"})
    require("depth" in key.labels and {"key", "value"} <= {*value.labels})
    precisions = {precision_of(product, narrow) for product in (first, second)}
    require(None not in precisions and are_floats(*first.invars, *second.invars))

    sizes = {
        label: size
        for x in (query, value, weights)
        for label, size in zip(x.labels, x.atom.aval.shape, strict=True)
    }
    require(all(isinstance(size, int) and size for size in sizes.values()))
    inner, factor = search.unscaled(search.bare(query))
    if {*inner.labels, None} == {*query.labels, None}:
        query, scale = inner, scale * factor
    order = [label for label in key.labels if label not in (None, "depth")]
    own = [label for label in query.labels if label not in (None, "depth", *order)]
    time = sorted(own, key=lambda label: (sizes[label] == sizes["key"], sizes[label]))[-1:]
    found = _Attention(
        *(query, key, value, result, sizes),
        batch=order[: order.index("key")],
        time=time,
        heads=order[order.index("key") + 1 :],
        group=[label for label in own if label not in time],
        scale=scale,
        precision="bfloat16" if precisions == {"bfloat16"} else "highest",
        bias=bias,
        hidden_score=hidden_score,
    )
    for mask in masks:
        known = search.constant(mask.atom)
        if known is not None and _is_causal(known, mask.labels, time):
            found.causal = True
        elif known is None or not known.all():
            found.masks.append(mask)
    # If anything else reads the scores or the weights, they must be computed anyway.
    shortcut = second.replace(invars=[x.atom for x in found.operands()])
    others = [shortcut if equation is second else equation for equation in search.equations]
    require(all(equation is not first for equation in jaxprs.prune(others, [*search.results])))
    return found


def _is_causal(mask: np.ndarray, labels: Labels, time: Sequence[Hashable]) -> bool:
    if mask.ndim < 2 or not time or not {*time, "key"} <= {*labels}:
        return False
    mask = np.moveaxis(mask, (labels.index(time[0]), labels.index("key")), (-2, -1))
    return bool((mask == np.tri(mask.shape[-2], mask.shape[-1])).all())


def with_attention(program: ClosedJaxpr, narrow: bool) -> ClosedJaxpr:
    """``program``, with our operator in place of each attention. It can still be differentiated."""
    if not _has_softmax(jaxprs.opened(program)):
        return program

    def in_loops(equation: Equation, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name in ("scan", "cond", jaxprs.REMAT):
            equation = jaxprs.with_bodies(equation, in_body)
        return jaxprs.bind(equation, operands)

    def in_body(body: Any) -> Any:
        changed = with_attention(body, narrow)
        if isinstance(body, ClosedJaxpr) or changed is body:
            return changed
        return body if changed.consts else changed.jaxpr

    flat = jaxprs.retraced(program, jaxprs.inlining(jaxprs.PLAIN_CALLS, in_loops))
    search, found = Search(flat), {}
    for equation in search.equations:
        is_sharded = any(any(getattr(x.aval.sharding, "spec", ())) for x in equation.outvars)
        for side in (0, 1) if equation.primitive.name == "dot_general" and not is_sharded else ():
            with contextlib.suppress(NoMatchError):
                found[id(equation)] = _match(search, equation, side, narrow).compute
    return jaxprs.substituted(flat, found)


def _has_softmax(jaxpr: Any) -> bool:
    """A quick test, which spares most programs from being traced again."""
    return any(
        equation.primitive.name == "reduce_max"
        or any(map(_has_softmax, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
