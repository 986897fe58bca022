"""Random shifts, flips and cut-outs of a batch of images."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class Augmentation:
    """Each image's change depends only on its own draw, so on no split of the batch.

    Attributes:
        shift: The furthest move each way, in pixels. The edge is repeated into the gap.
        flip: Whether half of the images are mirrored left to right.
        cutout: The side of a square that is painted with the image's mean colour.
    """

    shift: int = 0
    flip: bool = False
    cutout: int = 0

    def __call__(self, images: np.ndarray, draws: np.ndarray) -> np.ndarray:
        count, height, width, channels = images.shape
        span = 2 * self.shift + 1
        choices = (2, span, span, height, width)
        mirrored, top, left, hole_row, hole_column = np.unravel_index(
            draws % np.prod(choices), choices
        )
        # Whole pixels as single items, which NumPy moves far faster than three bytes each.
        pixel = np.dtype((np.void, channels * images.itemsize))
        pixels = np.array(images, order="C").view(pixel)[..., 0]
        if self.flip:
            pixels[mirrored == 1] = pixels[mirrored == 1, :, ::-1]
        if self.shift:
            rows = np.arange(-self.shift, height + self.shift).clip(0, height - 1)
            columns = np.arange(-self.shift, width + self.shift).clip(0, width - 1)
            padded = pixels.take(columns, axis=2).take(rows, axis=1)
            windows = sliding_window_view(padded, (height, width), axis=(1, 2))
            pixels = windows[np.arange(count), top, left]
        images = np.ascontiguousarray(pixels)[..., None].view(images.dtype)
        if self.cutout:
            corners = np.stack([hole_row, hole_column], axis=1) - self.cutout // 2
            colours = images[:, ::4, ::4].mean(axis=(1, 2))
            for image, colour, (row, column) in zip(images, colours, corners.tolist(), strict=True):
                image[max(row, 0) : row + self.cutout, max(column, 0) : column + self.cutout] = (
                    colour
                )
        return images
