"""Reconstruction: training an autoencoder to give its input back."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functional_nn import ops
from functional_nn.data import Source
from functional_nn.models import VAE
from functional_nn.training.reports._lines import after_files, number_lines
from functional_nn.training.reports._pictures import draw_images
from functional_nn.training.tasks._flat import jit_model
from functional_nn.training.tasks._task import Embedded, Measure
from functional_nn.training.tasks.arrays._array_task import ArrayTask

_PICTURE_COLUMNS = 16
_FITTED_CODES = 1024


class Reconstructed(NamedTuple):
    """Each example's code, what it decodes to in the input's units, and its file, for images."""

    codes: np.ndarray
    reconstructions: np.ndarray
    files: list[str]


class Reconstruction(ArrayTask, frozen=True, tag="reconstruction"):
    """The loss is in nats per example: Bernoulli for pixels, and else Gaussian once standardised.

    A VAE adds its KL divergence, which makes the loss the negative evidence lower bound.
    """

    def measure(
        self, model: Any, batch: Mapping[str, Array], *, training: bool
    ) -> dict[str, Measure]:
        x = self.inputs.normalize(batch["x"])
        is_variational = isinstance(model, VAE)
        codes, divergence = model.sample_codes(x) if is_variational else (model.encode(x), 0.0)
        # XLA vectorises along the last axis, which in an image is only its channels.
        decoded = model.decode(codes).reshape(len(x), -1)
        if self.inputs.pixels:
            target = batch["x"].reshape(decoded.shape) / 255
            losses = jax.nn.softplus(decoded) - target * decoded
            errors = jnp.square(ops.sigmoid(decoded) - target)
        else:
            errors = jnp.square(decoded - x.reshape(decoded.shape))
            losses = errors / 2
        measures = {"loss": losses.sum(axis=1) + divergence, "mse": errors.mean(axis=1)}
        if is_variational:
            measures["kl"] = divergence
        return measures

    def forward(self, model: Any, *inputs: Array) -> Array:
        return self._code_and_copy(model, *inputs)[1]

    def report(
        self, model: Any, source: Source, predictions: np.ndarray | None, folder: Path | None
    ) -> dict[str, float]:
        if folder and len(self.input_shape) == 3 and self.input_shape[2] in (1, 3):
            rng = np.random.default_rng(0)
            x = source.load(rng.permutation(len(source))[:_FITTED_CODES], 0, None)["x"]
            codes, copies = map(np.asarray, jit_model(self._code_and_copy, model)(x))
            drawn = rng.standard_normal((2 * _PICTURE_COLUMNS, model.latent), np.float32)
            if not isinstance(model, VAE):
                # With no prior, the samples come from a Gaussian fitted to the codes.
                _, spreads, axes = np.linalg.svd(codes - codes.mean(0), full_matrices=False)
                factor = spreads[:, None] * axes / len(codes) ** 0.5
                drawn = codes.mean(0) + drawn[:, : len(factor)] @ factor
            rows = {
                "Held-out images": x[:_PICTURE_COLUMNS],
                "Their reconstructions": copies[:_PICTURE_COLUMNS],
                "Samples": np.asarray(jit_model(self._decode, model)(drawn)),
            }
            draw_images(rows, _PICTURE_COLUMNS, folder / "reconstructions.png")
        return {}

    def predict(self, model: Any, *inputs: Any) -> Reconstructed:
        (codes, copies), files = self.apply(self._code_and_copy, model, inputs)
        return Reconstructed(codes, copies, files)

    def embed(self, model: Any, *inputs: Any) -> Embedded:
        codes, _, files = self.predict(model, *inputs)
        return Embedded(codes, files)

    def tabulate(self, predictions: Reconstructed) -> dict[str, Any]:
        return Embedded(predictions.codes, predictions.files).columns()

    def format(self, predictions: Reconstructed) -> Iterable[str]:
        return after_files(predictions.files, number_lines(predictions.codes, ".6g"))

    def _code_and_copy(self, model: Any, *inputs: Array) -> tuple[Array, Array]:
        codes = model.encode(self.inputs.normalize(*inputs))
        return codes, self._decode(model, codes)

    def _decode(self, model: Any, codes: Array) -> Array:
        decoded = model.decode(codes)
        if self.inputs.pixels:
            return 255 * ops.sigmoid(decoded)
        return decoded * jnp.array(self.inputs.scale) + jnp.array(self.inputs.mean)
