"""How exactly an operator multiplies."""

import jax
import jax.numpy as jnp
from fnn_kernels.blocks.precision import Precision
from jax import Array, lax

from functional_nn.ops.core._checks import check_choice

PrecisionLike = str | lax.Precision | None

_NAMES: dict[str, Precision] = {
    "default": "default",
    "high": "default",
    "highest": "highest",
    "float32": "highest",
    "bfloat16": "bfloat16",
}
_ALGORITHMS: dict[str | None, Precision] = {"F32_F32_F32": "highest", "BF16_BF16_F32": "bfloat16"}


def resolve_precision(op: str, precision: PrecisionLike, *factors: Array) -> Precision:
    """The precision of a product of ``factors``: as given, else JAX's default, else by dtype.

    Call it in the public function, and hand the result to the core as an option. A backward rule
    is traced later, when the caller's ``jax.default_matmul_precision`` may have ended.
    """
    if precision is None:
        default = jax.default_matmul_precision.value
        chosen = _NAMES.get(default or "default") or _ALGORITHMS.get(default, "default")
    else:
        name = precision.name.lower() if isinstance(precision, lax.Precision) else precision
        check_choice(op, name, _NAMES, "precision")
        chosen = _NAMES[name]
    dtype = jnp.result_type(*factors)
    if dtype == jnp.bfloat16 and chosen == "default":
        return "bfloat16"
    return "default" if dtype == jnp.float64 and chosen == "bfloat16" else chosen
