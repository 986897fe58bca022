from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from functional_nn import ops
from tests.ops.table import OpCase, Rejects, Sample, booleans, integers, normal


def windows(x, sizes, stride, padding, fill, dilation=1):
    """``[batch, *positions, channels, taps]``."""
    rank = x.ndim - 2
    steps = np.broadcast_to(stride, rank)
    extents = (np.broadcast_to(sizes, rank) - 1) * dilation + 1
    if padding == "CAUSAL":
        padding = [(extents[0] - 1, 0)]
    elif padding in ("REFLECT", "CIRCULAR"):
        edges = [(0, 0), *zip((extents - 1) // 2, extents // 2, strict=True), (0, 0)]
        x, padding = np.pad(x, edges, "wrap" if padding == "CIRCULAR" else "reflect"), 0
    elif isinstance(padding, str):
        lengths = np.array(x.shape[1:-1])
        total = np.maximum((-(-lengths // steps) - 1) * steps + extents - lengths, 0)
        padding = np.stack([total // 2, total - total // 2], 1) * (padding == "SAME")
    padded = np.pad(x, [(0, 0), *np.broadcast_to(padding, (rank, 2)), (0, 0)], constant_values=fill)
    view = sliding_window_view(padded, extents, tuple(range(1, rank + 1)))
    every = slice(None)
    view = view[every, *(slice(None, None, s) for s in steps), every, *[np.s_[::dilation]] * rank]
    return view.reshape(*view.shape[: rank + 2], -1)


def finished(y, residual=0, activation=None):
    y = y + residual
    return {None: y, "relu": np.maximum(y, 0), "silu": y / (1 + np.exp(-y))}[activation]


def conv(x, kernel, bias=0, stride=1, padding="SAME", dilation=1, groups=1, **ending):
    taps = windows(x, kernel.shape[:-2], stride, padding, 0, dilation)
    taps = taps.reshape(*taps.shape[:-2], groups, kernel.shape[-2], -1)
    weights = kernel.reshape(-1, kernel.shape[-2], groups, kernel.shape[-1] // groups)
    y = np.einsum("...gct,tcgk->...gk", taps, weights).reshape(*taps.shape[:-3], -1) + bias
    return finished(y, **ending)


def conv_transpose(x, kernel, bias=0, stride=1, padding="SAME", **ending):
    """Stamps the flipped kernel at each input position, then crops."""
    sizes, lengths = np.array(kernel.shape[:-2]), np.array(x.shape[1:-1])
    y = np.zeros((len(x), *((lengths - 1) * stride + sizes), kernel.shape[-1]))
    for tap in np.ndindex(*sizes):
        starts = sizes - 1 - tap
        places = (slice(a, a + n * stride, stride) for a, n in zip(starts, lengths, strict=True))
        y[:, *places] += x @ kernel[tap]
    if padding == "SAME":
        starts = (sizes - stride) // 2
        y = y[:, *(slice(a, a + n * stride) for a, n in zip(starts, lengths, strict=True))]
    return finished(y + bias, **ending)


def pool(reduce, x, window, stride=None, padding="VALID", count_padding=False):
    return reduce(windows(x, window, stride or window, padding, 0 if count_padding else np.nan), -1)


def masked_max_pool(x, mask, window):
    y = windows(np.where(mask[..., None], x, -np.inf), window, window, [(0, window - 1)], -np.inf)
    return np.where(np.isinf(y.max(-1)), 0, y.max(-1))


def resize(x, size, method="linear", align_corners=False):
    for axis, new in enumerate(size, 1):
        old = x.shape[axis]
        at = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new
        if method == "nearest":
            x = x.take(at.astype(int), axis)
        else:
            along = partial(np.interp, at if align_corners else at - 0.5, np.arange(old))
            x = np.apply_along_axis(along, axis, x)
    return x


LINE, IMAGE, VOLUME = normal(2, 7, 2), normal(2, 5, 4, 2), normal(2, 4, 3, 2, 2)
FLAT = Rejects(Sample(normal(3, 2), 2), ValueError, r"\(3, 2\)")


def channel_errors(x, *window):
    return [
        Rejects(Sample(x, normal(*window, 3, 4)), ValueError, "channels"),
        Rejects(Sample(x, integers(*window, 2, 4, high=2)), TypeError, "dtype int32"),
        Rejects(Sample(x, normal(*window, 2, 4), stride=0), ValueError, "stride"),
    ]


CASES = [
    OpCase(
        ops.conv1d,
        conv,
        samples=[
            Sample(LINE, normal(2, 2, 3), normal(3), stride=2),
            Sample(LINE, normal(3, 1, 4), padding=[(3, 0)], dilation=2, groups=2),
            Sample(
                LINE,
                normal(3, 2, 2),
                padding="CAUSAL",
                dilation=2,
                residual=LINE,
                activation="silu",
            ),
            Sample(LINE, normal(4, 2, 3), padding="CIRCULAR", dilation=6),
        ],
        errors=channel_errors(LINE, 3),
    ),
    OpCase(
        ops.conv2d,
        conv,
        samples=[
            Sample(IMAGE, normal(3, 3, 2, 3), normal(3), activation="relu"),
            Sample(IMAGE, normal(3, 2, 2, 3), stride=(2, 1), padding="VALID"),
            Sample(IMAGE, normal(4, 3, 2, 3), stride=(2, 1), padding="REFLECT"),
        ],
        errors=[
            *channel_errors(IMAGE, 3, 3),
            Rejects(Sample(IMAGE, normal(3, 3, 2, 3), padding="CAUSAL"), ValueError, "one spatial"),
            Rejects(Sample(IMAGE, normal(3, 3, 2, 3), residual=IMAGE), ValueError, "residual"),
        ],
    ),
    OpCase(
        ops.conv3d,
        conv,
        samples=[
            Sample(VOLUME, normal(3, 2, 2, 2, 3), normal(3), stride=(2, 1, 1), activation="silu"),
            Sample(VOLUME, normal(2, 1, 2, 1, 2), normal(2), dilation=2, groups=2, residual=VOLUME),
            Sample(VOLUME, normal(3, 2, 2, 1, 2), normal(2), stride=(2, 1, 1), groups=2),
            Sample(VOLUME, normal(3, 1, 1, 2, 2), residual=VOLUME),
        ],
        errors=channel_errors(VOLUME, 3, 3, 3),
    ),
    OpCase(
        ops.conv_transpose3d,
        conv_transpose,
        samples=[
            Sample(
                normal(1, 2, 2, 1, 2), normal(4, 2, 2, 2, 3), normal(3), stride=2, activation="silu"
            )
        ],
        errors=[
            Rejects(
                Sample(VOLUME, normal(2, 2, 2, 2, 3), padding="REFLECT"), ValueError, "'VALID', an"
            )
        ],
    ),
    OpCase(
        ops.conv_transpose1d,
        conv_transpose,
        samples=[Sample(LINE, normal(3, 2, 3), normal(3), stride=2, padding="VALID")],
        errors=channel_errors(LINE, 3),
    ),
    OpCase(
        ops.conv_transpose2d,
        conv_transpose,
        samples=[Sample(normal(1, 2, 3, 2), normal(3, 4, 2, 3), normal(3), stride=2)],
        errors=channel_errors(IMAGE, 3, 3),
    ),
    OpCase(
        ops.max_pool1d,
        partial(pool, np.nanmax),
        samples=[Sample(LINE, 3, stride=2, padding="SAME")],
        errors=[FLAT],
    ),
    OpCase(
        ops.max_pool2d,
        partial(pool, np.nanmax),
        samples=[Sample(IMAGE, 2), Sample(IMAGE, (3, 2), stride=1, padding=1)],
        errors=[FLAT],
    ),
    OpCase(
        ops.max_pool3d,
        partial(pool, np.nanmax),
        samples=[Sample(VOLUME, (3, 2, 2), stride=2, padding="SAME")],
        errors=[FLAT],
    ),
    OpCase(
        ops.avg_pool3d,
        partial(pool, np.nanmean),
        samples=[Sample(VOLUME, (3, 2, 2), stride=2, padding="SAME")],
        errors=[FLAT],
    ),
    OpCase(
        ops.avg_pool1d,
        partial(pool, np.nanmean),
        samples=[Sample(LINE, 3, stride=2, padding="SAME")],
        errors=[FLAT],
    ),
    OpCase(
        ops.avg_pool2d,
        partial(pool, np.nanmean),
        samples=[
            Sample(IMAGE, (3, 2), stride=1, padding="SAME"),
            Sample(IMAGE, 2, padding=1, count_padding=True),
        ],
        errors=[FLAT],
    ),
    OpCase(
        ops.global_avg_pool,
        lambda x: x.mean(tuple(range(1, x.ndim - 1))),
        samples=[Sample(IMAGE), Sample(LINE), Sample(VOLUME)],
        errors=[Rejects(Sample(normal(3, 2)), ValueError, r"\(3, 2\)")],
    ),
    OpCase(
        ops.masked_max_pool1d,
        masked_max_pool,
        samples=[Sample(LINE, booleans(2, 7), 3)],
        errors=[Rejects(Sample(LINE, booleans(2, 6), 3), ValueError, r"\(2, 6\)")],
    ),
    OpCase(
        ops.resize,
        resize,
        samples=[
            Sample(IMAGE, (3, 9)),
            Sample(LINE, (16,), method="nearest"),
            Sample(normal(1, 2, 3, 2, 2), (3, 2, 4), align_corners=True),
        ],
        errors=[
            FLAT,
            Rejects(Sample(IMAGE, (2, 8, 8, 2)), ValueError, "size"),
            Rejects(Sample(IMAGE, (8, 8), method="cubic"), ValueError, "cubic"),
        ],
    ),
]
