"""The ``[optimizer]`` section, as an optax transformation."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import msgspec
import optax

from functional_nn import optimizers
from functional_nn.training.tasks._task import Fraction, Section

_Magnitude = Annotated[float, msgspec.Meta(ge=0)]


class OptimizerConfig(Section, frozen=True):
    """The update rule, its learning-rate schedule and gradient clipping."""

    name: Literal["sgd", "adam", "adamw", "rmsprop", "adagrad"] = "adamw"
    learning_rate: _Magnitude = 1e-3
    momentum: Fraction = 0.9
    nesterov: bool = False
    beta2: Fraction | None = None
    eps: _Magnitude = 1e-8
    weight_decay: _Magnitude = 0.0
    schedule: Literal["constant", "cosine", "linear", "exponential", "inverse_sqrt"] = "constant"
    warmup: _Magnitude = 0.0
    final_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.01
    clip_norm: _Magnitude = 0.0
    clip_value: _Magnitude = 0.0

    def __post_init__(self) -> None:
        if self.schedule == "exponential" and not self.final_fraction:
            raise ValueError("an exponential schedule needs a final_fraction above 0")
        if self.nesterov and self.name != "sgd":
            raise ValueError('nesterov needs name = "sgd"')

    def learning_rates(self, steps: int) -> optax.Schedule:
        """The learning rate at each step of a run of ``steps``."""
        peak, final = self.learning_rate, self.final_fraction
        warmup = round(self.warmup * steps if self.warmup < 1 else self.warmup)
        rest, knee = max(steps - warmup, 1), max(warmup, 1)
        decay: optax.Schedule
        match self.schedule:
            case "constant":
                decay = optax.constant_schedule(peak)
            case "cosine":
                decay = optax.cosine_decay_schedule(peak, rest, final)
            case "linear":
                decay = optax.linear_schedule(peak, peak * final, rest)
            case "exponential":
                decay = optax.exponential_decay(peak, rest, final)
            case "inverse_sqrt":
                decay = lambda step: peak * jnp.sqrt(knee / (step + knee))  # noqa: E731
        if not warmup:
            return decay
        return optax.join_schedules(
            [optax.linear_schedule(peak / warmup, peak, warmup), decay], [warmup]
        )

    def build(self, steps: int) -> optax.GradientTransformation:
        """The optimizer for a run of ``steps``."""
        rates = self.learning_rates(steps)
        parts = []
        if self.clip_value:
            parts.append(optax.clip(self.clip_value))
        if self.clip_norm:
            parts.append(optimizers.clip_by_global_norm(self.clip_norm))
        if self.weight_decay and self.name != "adamw":
            parts.append(optax.add_decayed_weights(self.weight_decay, _is_kernel))
        match self.name:
            case "sgd":
                rule = optax.sgd(rates, self.momentum or None, self.nesterov)
            case "rmsprop":
                rule = optax.rmsprop(rates, 0.9 if self.beta2 is None else self.beta2, self.eps)
            case "adagrad":
                rule = optax.adagrad(rates, eps=self.eps)
            case "adam" | "adamw":
                rule = optimizers.adam(
                    rates,
                    self.momentum,
                    0.999 if self.beta2 is None else self.beta2,
                    self.eps,
                    weight_decay=self.weight_decay if self.name == "adamw" else 0.0,
                    mask=_is_kernel,
                )
        return optimizers.chain(*parts, rule) if parts else rule


def _is_kernel(parameters: Any) -> Any:
    """Weight decay leaves biases and normalisation scales alone."""
    return jax.tree.map(lambda parameter: parameter.ndim > 1, parameters)
