"""Keeps the channels last between the convolutions of a program that has them first.

The kernels want them last, so such a program would be transposed before and after each. Here the
chains between kernels are transposed too. XLA then cancels the transposes that meet.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from functional_nn.rewrite import _jaxprs as jaxprs
from functional_nn.rewrite._chains import Chains, Link, Pattern, Use, View, cut, is_large
from functional_nn.rewrite._graph import REDUCTIONS, Equation, Graph


def with_channels_last(flat: ClosedJaxpr) -> ClosedJaxpr:
    """``flat``, with each chain that touches a channels-first image computed channels last."""
    graph = Graph(flat)
    views = {graph.source(x): view for each in graph.equations for x, view in _images(each)}
    if not views:
        return flat
    touching = collections.defaultdict(list)
    for link in Chains(graph).links.values():
        for x in _whole_arrays(link):
            touching[x].append(link)
    moved: dict[Any, Array] = {}
    found, pending = {}, list(views)
    while pending:
        view = views[x := pending.pop()]
        for link in touching[x]:
            patterns = link.result, *(use.pattern for use in link.uses)
            if id(link.equation) not in found and all(cut(each, view) for each in patterns):
                found[id(link.equation)] = partial(_compute, link, view, moved)
                fresh = [each for each in _whole_arrays(link) if each not in views]
                views.update(dict.fromkeys(fresh, view))
                pending += fresh
    return jaxprs.substituted(flat, found)


def _images(equation: Equation) -> Iterator[tuple[Any, View]]:
    """The channels-first arrays of a convolution or pooling, as ``[batch, channels, pixels]``."""
    parameters, arrays = equation.params, [*equation.invars, *equation.outvars]
    if equation.primitive.name == "conv_general_dilated":
        batch, channels, *_ = parameters["dimension_numbers"].lhs_spec
        # A kernel's gradient exchanges the first two axes, and both of its operands are images.
        images = {(0, 1): arrays[::2], (1, 0): arrays[:2]}.get((batch, channels), [])
        first = 2
    else:
        window = parameters.get("window_dimensions", (1,))
        images = arrays if window[-1] > 1 else []
        first = next((axis for axis, taps in enumerate(window) if taps > 1), 0)
    for x in filter(is_large, images) if first > 1 else ():
        shape = x.aval.shape
        yield x, (math.prod(shape[: first - 1]), shape[first - 1], math.prod(shape[first:]))


def _whole_arrays(link: Link) -> list[Any]:
    uses = Use(link.equation.outvars[0], link.result), *link.uses
    return jaxprs.variables(use.atom for use in uses if use.is_whole)


def _compute(link: Link, view: View, moved: dict[Any, Array], values: dict[Any, Any]) -> list[Any]:
    """The link's result. ``moved`` holds the arrays that are known with their channels last."""
    equation, (y,) = link.equation, link.equation.outvars
    shape, operands = (view[0], view[2], view[1]), []
    for use in link.uses:
        x = moved.get((use.atom, view)) if use.is_whole and jaxprs.variables([use.atom]) else None
        if x is None:
            x = jnp.asarray(jaxprs.read(values, [use.atom])[0], use.atom.aval.dtype)
            runs, order = _runs(use, view)
            x = x.reshape([size if varies else 1 for size, varies in runs]).transpose(order)
            x = jnp.broadcast_to(x, [runs[axis][0] for axis in order]).reshape(shape)
        operands.append(x)

    runs, order = _runs(Use(y, link.result), view)
    sizes = [runs[axis][0] for axis in order]
    if equation.primitive.name in REDUCTIONS:
        axes = tuple(place for place, axis in enumerate(order) if not runs[axis][1])
        total = equation.primitive.bind(
            operands[0].reshape(sizes), **equation.params | {"axes": axes}
        )
        result = jnp.expand_dims(total, axes)
    else:
        is_spread = equation.primitive.name == "broadcast_in_dim"
        moved[y, view] = operands[0] if is_spread else jaxprs.bind(equation, operands)[0]
        result = moved[y, view].reshape(sizes)
    return [jnp.moveaxis(result, range(len(order)), order).reshape(y.aval.shape)]


def _runs(use: Use, view: View) -> tuple[Pattern, Sequence[int]]:
    """An array's runs within the view's axes, and their order when the channels are last."""
    # With the array's own axes, a transpose is just the inverse of the kernel's beside it.
    own = use.is_whole and cut(tuple((size, True) for size in use.atom.aval.shape), view)
    batch, channels, pixels = own or cast(list[Pattern], cut(use.pattern, view))
    places = list(range(len(batch + channels + pixels)))
    places += [places.pop(len(batch)) for _ in channels]
    return batch + channels + pixels, places
