"""Regression: each example has one number, or several."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from functional_nn import data, ops
from functional_nn.data import Examples
from functional_nn.kann._conversion import Affine
from functional_nn.training.reports._lines import number_lines
from functional_nn.training.reports._pictures import draw_estimates
from functional_nn.training.tasks.heads._head import Head, Judged


class Estimated(NamedTuple):
    """Each example's values, in the targets' own units, and its file, for images."""

    values: np.ndarray
    files: list[str]


class Numbers(Head, frozen=True, tag="regression"):
    """The model gives each target, less ``mean`` and over ``scale``."""

    mean: list[float]
    scale: list[float]

    rising: ClassVar[tuple[str, ...]] = ("r2",)
    unit: ClassVar[str] = "target"

    @classmethod
    def learn(cls, values: np.ndarray) -> "Numbers":
        """From the training split's ``[examples, targets]``."""
        scale = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
        return cls(values.mean(axis=0).tolist(), scale.tolist())

    @property
    def outputs(self) -> int:
        return len(self.mean)

    def describe(self, target: str = "") -> str:
        return f"Regression{target}"

    def targets(self, examples: Examples) -> np.ndarray:
        values = data.target_values(examples)
        if values.shape[1] != self.outputs:
            raise ValueError(
                f"{examples.origin} has {values.shape[1]} targets, not {self.outputs}."
            )
        return ((values - self.mean) / self.scale).astype(np.float32)

    def values(self, outputs: Any) -> Any:
        """In the targets' own units: in double precision for NumPy's, or else under ``jit``."""
        return outputs * np.array(self.scale) + np.array(self.mean)

    def losses(self, members: Array, y: Array, *, training: bool) -> Array:
        return ops.mse(members, jnp.broadcast_to(y[:, None], members.shape))

    def combine(self, members: Array) -> Array:
        return members.mean(axis=1)

    def measure(self, outputs: Array, y: Array) -> dict[str, Any]:
        errors = (outputs - y) * jnp.array([self.scale])
        return {"rmse": jnp.square(errors).mean(axis=-1), "mae": jnp.abs(errors).mean(axis=-1)}

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"rmse": means["rmse"] ** 0.5}

    def score(self, judged: Judged) -> dict[str, float]:
        y, estimates = map(self.values, judged)
        errors, variances = np.square(estimates - y).mean(axis=0), y.var(axis=0)
        varies = np.ptp(y, axis=0) > 0
        r2 = {"r2": float(1 - (errors[varies] / variances[varies]).mean())} if varies.any() else {}
        return r2 | {
            "baseline/rmse": float(variances.mean() ** 0.5),
            "baseline/mae": float(np.abs(y - y.mean(axis=0)).mean()),
        }

    def verdict(self, metrics: dict[str, float]) -> list[str]:
        error, guess = metrics["rmse"], metrics["baseline/rmse"]
        lines = [f"baseline, always the mean: rmse {guess:.5g}, mae {metrics['baseline/mae']:.5g}"]
        if not error < 0.99 * guess:
            lines.append(f"The model's RMSE, {error:.5g}, is no better than the baseline's.")
        return lines

    def draw(self, judged: Judged, folder: Path) -> None:
        y, estimates = map(self.values, judged)
        draw_estimates(y, estimates, folder / "predicted.png")

    def predictions(self, estimates: np.ndarray, files: list[str]) -> Estimated:
        values = self.values(estimates)
        return Estimated(values[:, 0] if self.outputs == 1 else values, files)

    def lines(self, predictions: Estimated) -> Iterable[str]:
        # Enough decimals to show a hundred-thousandth of the target's spread.
        places = max(0, 5 - int(np.floor(np.log10(min(self.scale)))))
        return number_lines(predictions.values.reshape(-1, self.outputs), f".{places}f")

    def columns(self, predictions: Estimated) -> dict[str, np.ndarray]:
        if self.outputs == 1:
            return {"prediction": predictions.values}
        return {f"prediction_{index}": column for index, column in enumerate(predictions.values.T)}

    def exported(self, outputs: Array) -> Array:
        return self.values(outputs)

    def served(self, outputs: Array) -> dict[str, Array]:
        return {"prediction": outputs[:, 0] if self.outputs == 1 else outputs}

    def export_notes(self) -> dict[str, Any]:
        return {"values": "estimates"}

    def kann_ending(self) -> tuple[list[Any], Any]:
        return [Affine(scale=self.scale, shift=self.mean)], "mse"
