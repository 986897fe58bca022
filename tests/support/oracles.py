"""Convolution and pooling in float64 NumPy, one tap at a time, and random geometry for them."""

import numpy as np
from fnn_kernels.spatial.geometry import Axis, Windows


def taps(windows):
    """For each tap: its place in the window, and the outputs and inputs that it joins."""

    def joined(axis, tap):
        inputs = np.arange(axis.outputs) * axis.stride + tap * axis.dilation - axis.before
        inside = (inputs >= 0) & (inputs < axis.size)
        return np.flatnonzero(inside), inputs[inside]

    for place in np.ndindex(*windows.window):
        outputs, inputs = zip(*map(joined, windows, place), strict=True)
        yield place, (slice(None), *np.ix_(*outputs)), (slice(None), *np.ix_(*inputs))


def convolution(x, kernel, dy, windows, groups=1):
    """The output, and the gradients of the input and the kernel."""
    x, kernel, dy = (np.asarray(array, np.float64) for array in (x, kernel, dy))
    y, dx, dkernel = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(kernel)
    depth, width = kernel.shape[2], kernel.shape[3] // groups
    for place, outputs, inputs in taps(windows):
        for group in range(groups):
            read = (*inputs, slice(group * depth, (group + 1) * depth))
            written = (*outputs, slice(group * width, (group + 1) * width))
            weights = (*place, slice(None), written[-1])
            y[written] += x[read] @ kernel[weights]
            dx[read] += dy[written] @ kernel[weights].T
            dkernel[weights] = x[read].reshape(-1, depth).T @ dy[written].reshape(-1, width)
    return y, dx, dkernel


def max_pool(x, dy, windows):
    """The output and the gradient, which goes to the first maximum or the first NaN."""
    y, winner = np.zeros(dy.shape), np.full(dy.shape, -1)
    for tap, (_, outputs, inputs) in enumerate(taps(windows)):
        new, old = x[inputs], y[outputs]
        wins = (winner[outputs] < 0) | (new > old) | (np.isnan(new) & ~np.isnan(old))
        y[outputs], winner[outputs] = np.where(wins, new, old), np.where(wins, tap, winner[outputs])
    dx = np.zeros(x.shape)
    for tap, (_, outputs, inputs) in enumerate(taps(windows)):
        dx[inputs] += np.where(winner[outputs] == tap, dy[outputs], 0)
    return y, dx


def avg_pool(x, dy, windows):
    """The output and the gradient, with padding left out of the count."""
    y, counts, dx = np.zeros(dy.shape), np.zeros(dy.shape), np.zeros(x.shape)
    for _, outputs, inputs in taps(windows):
        y[outputs] += x[inputs]
        counts[outputs] += 1
    for _, outputs, inputs in taps(windows):
        dx[inputs] += (dy / counts)[outputs]
    return y / counts, dx


def random_windows(rng, *, pooling=False, largest=24):
    def axis():
        size, taps = int(rng.integers(1, largest)), int(rng.choice([1, 2, 3, 3, 3, 4, 5, 7]))
        stride = int(rng.choice([1, 1, 1, 2, 2, 3]))
        dilation = 1 if pooling else int(rng.choice([1, 1, 1, 2, 3]))
        padding = rng.integers(0, taps, 2) if pooling else rng.integers(-1, 4, 2)
        drawn = Axis(size, taps, stride, *(padding * (rng.random() < 0.7)).tolist(), dilation)
        return drawn if drawn.outputs > 0 and drawn.size + min(padding) > 1 else axis()

    return Windows(Axis() if rng.random() < 0.2 else axis(), axis())


def relative_error(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / (np.linalg.norm(want) or 1)
