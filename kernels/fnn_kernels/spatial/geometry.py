"""Where a sliding window lies on its input."""

from typing import NamedTuple

from fnn_kernels.blocks.precision import Precision

_PASS_TAPS = 6  # Writing a pixel and reading it back costs as much as so many taps.


class Axis(NamedTuple):
    """One spatial axis. Tap ``t`` of output ``o`` reads ``o * stride + t * dilation - before``.

    Negative padding crops.
    """

    size: int = 1
    taps: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """The distance that one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    def reach(self, outputs: int) -> int:
        """The distance that so many neighbouring windows cover."""
        return (outputs - 1) * self.stride + self.span

    @property
    def padded(self) -> bool:
        """Whether any window leaves the input."""
        return self.before > 0 or self.reach(self.outputs) - self.before > self.size

    @property
    def inner(self) -> range:
        """The outputs whose windows lie wholly in the input."""
        last = (self.before + self.size - self.span) // self.stride
        return range(max(-(-self.before // self.stride), 0), min(last + 1, self.outputs))

    @property
    def always_overlaps(self) -> bool:
        """Whether every undilated window holds some of the input."""
        last_start = (self.outputs - 1) * self.stride - self.before
        return self.size > 0 and self.before < self.taps and last_start < self.size

    @property
    def live_taps(self) -> range:
        """The taps, less those at either end that read only padding. Never empty."""
        first = max(-(((self.outputs - 1) * self.stride - self.before) // self.dilation), 0)
        last = min((self.before + self.size - 1) // self.dilation, self.taps - 1)
        return range(first, last + 1) or range(self.taps)

    def trimmed(self) -> "Axis":
        """The same outputs, from the live taps alone."""
        live = self.live_taps
        before = self.before - live.start * self.dilation
        after = self.after - (self.taps - live.stop) * self.dilation
        return self._replace(taps=len(live), before=before, after=after)

    def mirrored(self) -> "Axis":
        """At stride 1, the axis that takes outputs back to inputs through the flipped window."""
        edge = self.span - 1
        return self._replace(size=self.outputs, before=edge - self.before, after=edge - self.after)


class Windows(NamedTuple):
    """The windows over a ``[batch, rows, columns, channels]`` array."""

    rows: Axis
    columns: Axis

    @property
    def input_size(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def output_size(self) -> tuple[int, int]:
        return self.rows.outputs, self.columns.outputs

    @property
    def window(self) -> tuple[int, int]:
        return self.rows.taps, self.columns.taps

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def stride(self) -> tuple[int, int]:
        return self.rows.stride, self.columns.stride

    @property
    def dilation(self) -> tuple[int, int]:
        return self.rows.dilation, self.columns.dilation

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple((axis.before, axis.after) for axis in self)

    @property
    def padded(self) -> bool:
        return self.rows.padded or self.columns.padded

    def mirrored(self) -> "Windows":
        return Windows(self.rows.mirrored(), self.columns.mirrored())

    def pooling_passes(self) -> list["Windows"]:
        """Windows that overlap much are cheaper to pool along the rows, then down the columns."""
        rows, columns = self
        apart = rows.size * (columns.taps + _PASS_TAPS) + rows.outputs * rows.taps
        if apart >= rows.outputs * self.taps:
            return [self]
        return [Windows(Axis(rows.size), columns), Windows(rows, Axis(columns.outputs))]


class Convolution(NamedTuple):
    """A convolution, apart from its batch and channel counts.

    Attributes:
        windows: Where the kernel lies on the input.
        groups: The number of independent channel groups.
        precision: How exactly to multiply.
        depth: One more axis in front, for volumes. Only `depthwise_runs` takes those.
    """

    windows: Windows
    groups: int = 1
    precision: Precision = "default"
    depth: Axis | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.depth, *self.windows) if self.depth else self.windows

    def mirrored(self) -> "Convolution":
        return self._replace(windows=self.windows.mirrored())

    def trimmed(self) -> "Convolution":
        return self._replace(windows=Windows(*map(Axis.trimmed, self.windows)))

    def flattened(self) -> "Convolution":
        """The same, for reshaped arrays: a window as wide as its image reads a row as one pixel."""
        rows, columns = self.windows
        is_whole = columns.size > 1 and columns == Axis(columns.size, columns.size, columns.stride)
        if not is_whole or self.groups > 1:
            return self
        return self._replace(windows=Windows(Axis(), rows)).flattened()
