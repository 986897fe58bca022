"""Packs one stretch of each factor of a blocked product, inside a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from fnn_kernels.blocks.factors import Formula, Stretches, Words
from fnn_kernels.blocks.loops import Cover, Index, Ref, floats, loop, odd_lines, round_up
from fnn_kernels.blocks.narrow import FLOAT32, INT16, UINT8
from fnn_kernels.blocks.packing import pack_panels
from fnn_kernels.blocks.precision import wide
from fnn_kernels.blocks.register_tile import product
from fnn_kernels.blocks.scales import FROM_INTEGERS, SCALE_ROWS, measure, scaler
from fnn_kernels.compiler import current_cpu
from fnn_kernels.linear.gemm.plans import Plan

UNSIGNED_OFFSET = 128  # Added to the left factor's 8-bit values, where they must be unsigned.
_OFFSET_SUMS = 2  # The row of the right factor's scales that holds what that adds to each sum.


class Line(NamedTuple):
    """A tile's rows of the left factor, or a panel's columns of the right one.

    Attributes:
        words: Loads word ``k`` of each.
        exact: Loads value ``k`` of each, in float32, for the sums that int16 cannot do.
        scales: What turns their integers back into values.
    """

    words: Callable[[Index], Array]
    exact: Callable[[Index], Array]
    scales: Callable[[], Array]


def _words(
    plan: Plan, source: Any, axis: int, stretch: Index, first: Index, scales_ref: Ref, offset: int
) -> Words:
    """A factor's stretch, measured for as many lines from ``first`` as ``scales_ref`` holds."""
    if not plan.format.is_integer:
        return Words(source, axis, plan.stretches, stretch)
    measure(plan.format, source, axis, plan.stretches.values.part(stretch), first, scales_ref)
    return Words(source, axis, plan.stretches, stretch, scaler(scales_ref, axis, first, offset))


def _shape(plan: Plan, needed: bool, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape if needed else (1,) * len(shape), plan.format.word)


class Left(NamedTuple):
    """The left factor, packed a group of tiles at a time."""

    plan: Plan
    source: Any
    packed_ref: Ref
    scales_ref: Ref

    @staticmethod
    def scratch(plan: Plan) -> list[Any]:
        rows, words = plan.groups.size, plan.stretches.words
        shape = (words, round_up(rows, 8)) if plan.transpose_a else (rows, odd_lines(words))
        return [_shape(plan, plan.packs_a, *shape), floats(SCALE_ROWS, rows)]

    def pack(self, stretch: Index, top: Index) -> None:
        plan, rows, words = self.plan, self.plan.groups.size, self.plan.stretches.words
        axis, offset = 1 - plan.transpose_a, UNSIGNED_OFFSET * (plan.format == UINT8)
        source = _words(plan, self.source, axis, stretch, top, self.scales_ref, offset)
        if plan.transpose_a:

            @loop(words, unroll=2)
            def _(k: Index) -> None:
                self.packed_ref[k, :rows] = source[k, pl.ds(top, rows)]

            return
        pieces = Cover(words, min(words, 2 * current_cpu().lanes))

        @loop(rows)
        def _(row: Index) -> None:
            @loop(pieces.blocks)
            def _(piece: Index) -> None:
                self.packed_ref[row, pieces.part(piece)] = source[top + row, pieces.part(piece)]

    def tile(self, stretch: Index, top: Index, within: Index) -> Line:
        """The tile that starts ``within`` rows below the top of its group."""
        plan, start = self.plan, self.plan.stretches.values.start(stretch)
        own, rows = pl.ds(within, plan.height), pl.ds(top + within, plan.height)

        def exact(k: Index) -> Array:
            if plan.transpose_a:
                return wide(self.source[start + k, rows])
            if not isinstance(self.source, Formula):
                return wide(self.source[rows, start + k])
            return self.source[rows, pl.ds(start + k, 1)][:, 0]

        def packed(k: Index) -> Array:
            return self.packed_ref[k, own] if plan.transpose_a else self.packed_ref[own, k]

        words = packed if plan.packs_a else exact
        return Line(words, exact, lambda: self.scales_ref[FROM_INTEGERS, own])


class Right(NamedTuple):
    """One block of the right factor's columns, from ``left`` on, packed as panels."""

    plan: Plan
    source: Any
    left: Index
    packed_ref: Ref
    scales_ref: Ref
    exact_ref: Ref = None
    has_exact_ref: Ref = None

    @staticmethod
    def packed_shapes(plan: Plan) -> list[Any]:
        # An odd length keeps the panels out of each other's cache sets.
        width = round_up(plan.panels.size, current_cpu().lanes)
        packed = _shape(plan, plan.packs_b, plan.panels.blocks, plan.stretches.words | 1, width)
        return [packed, floats(SCALE_ROWS, plan.columns.size if plan.format.is_integer else 1)]

    @staticmethod
    def exact_shapes(plan: Plan) -> list[Any]:
        depth = plan.stretches.values.size if plan.format == INT16 else 1
        return [floats(plan.panels.blocks, depth, plan.panels.size), floats(plan.panels.blocks)]

    def pack(self, stretch: Index) -> None:
        plan, axis = self.plan, int(self.plan.transpose_b)
        pack_panels(
            _words(plan, self.source, axis, stretch, self.left, self.scales_ref, 0),
            self.packed_ref.at[:, : plan.stretches.words, : plan.panels.size],
            lambda panel: (0, self.left + plan.panels.start(panel)),
            transposed=plan.transpose_b,
        )
        if plan.format == UINT8:
            loop(plan.panels.blocks)(self._sum_offsets)

    def _sum_offsets(self, panel: Index) -> None:
        plan, words = self.plan, self.panel(0, panel).words
        offsets = UINT8.pack([jnp.full(1, UNSIGNED_OFFSET, jnp.float32)] * UINT8.group)
        zeros = UINT8.zeros(1, plan.panels.size)
        sums = product(plan.stretches.words, lambda _: offsets, words, zeros, UINT8)
        self.scales_ref[_OFFSET_SUMS, plan.panels.part(panel)] = (-sums[0]).astype(jnp.float32)

    def first_sums(self, panel: Index, height: int) -> Array:
        """The tile that a sum starts from."""
        zeros = self.plan.format.zeros(height, self.plan.panels.size)
        if self.plan.format != UINT8:
            return zeros
        return zeros + self.scales_ref[_OFFSET_SUMS, self.plan.panels.part(panel)].astype(jnp.int32)

    def panel(self, stretch: Index, panel: Index) -> Line:
        plan, start = self.plan, self.plan.stretches.values.start(stretch)
        own = plan.panels.part(panel)

        def words(k: Index) -> Array:
            if plan.packs_b:
                return self.packed_ref[panel, k, : own.size]
            return wide(self.source[start + k, pl.ds(self.left + own.start, own.size)])

        return Line(
            words, lambda k: self.exact_ref[panel, k], lambda: self.scales_ref[FROM_INTEGERS, own]
        )

    def forget_exact(self) -> None:
        @loop(self.plan.panels.blocks)
        def _(panel: Index) -> None:
            self.has_exact_ref[panel] = jnp.float32(0)

    def pack_exact(self, stretch: Index, panel: Index) -> None:
        """Packs a panel in float32, unless an earlier tile has needed it."""
        plan, values = self.plan, self.plan.stretches.values

        @pl.when(self.has_exact_ref[panel] == 0)
        def _() -> None:
            self.has_exact_ref[panel] = jnp.float32(1)
            stretches = Stretches(FLOAT32, values.total, values.size)
            pack_panels(
                Words(self.source, int(plan.transpose_b), stretches, stretch),
                self.exact_ref.at[pl.ds(panel, 1)],
                lambda _: (0, self.left + plan.panels.start(panel)),
                transposed=plan.transpose_b,
            )
