"""The symmetric eigendecomposition, and principal components on top of it."""

from typing import NamedTuple

import jax.numpy as jnp
from fnn_kernels.blocks.precision import wide
from jax import Array
from jax.typing import ArrayLike

from functional_nn.ops.arrays._reductions import reduce_mean
from functional_nn.ops.core._checks import as_floating, check_rank
from functional_nn.ops.core._compiled import compiled
from functional_nn.ops.core._differentiable import differentiable
from functional_nn.ops.linear._products import gemm
from functional_nn.ops.pointwise._arithmetic import divide, subtract


@compiled
def eigh(matrix: ArrayLike) -> tuple[Array, Array]:
    """The eigenvalues ``w`` and eigenvectors ``V`` of the symmetric part of ``[..., n, n]``.

    ``w`` ascends. The vectors are the columns of ``V``, each with its largest element positive.

    Gradient: the symmetric part of ``V @ (diag(dw) + F * (V.T @ dV)) @ V.T``, where
    ``F[i, j] = 1 / (w[j] - w[i])``, or 0 between equal eigenvalues.
    """
    matrix = as_floating("eigh", matrix, "matrix")
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or not matrix.shape[-1]:
        raise ValueError(f"eigh: matrix has shape {matrix.shape}, but needs [..., n, n], n > 0.")
    values, vectors = _eigh(wide(matrix))
    return values.astype(matrix.dtype), vectors.astype(matrix.dtype)


@differentiable
def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    # LAPACK's signs are arbitrary, and jump as the matrix changes.
    flipped = vectors.max(-2, keepdims=True) < -vectors.min(-2, keepdims=True)
    return values, jnp.where(flipped, -vectors, vectors)


def _eigh_fwd(matrix: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    decomposition = _eigh(matrix)
    return decomposition, decomposition


def _eigh_bwd(decomposition: tuple[Array, Array], dy: tuple[Array, Array]) -> tuple[Array]:
    (values, vectors), (dvalues, dvectors) = decomposition, dy
    gaps = values[..., None, :] - values[..., :, None]
    mixing = (vectors.mT @ dvectors) / jnp.where(gaps == 0, jnp.inf, gaps)
    dmatrix = (vectors @ mixing + vectors * dvalues[..., None, :]) @ vectors.mT
    return ((dmatrix + dmatrix.mT) / 2,)


_eigh.defvjp(_eigh_fwd, _eigh_bwd)


class PrincipalComponents(NamedTuple):
    """What ``pca`` finds. Project with ``(x - mean) @ directions.T``.

    Attributes:
        directions: ``[components, features]``, orthonormal, the most important first.
        variances: ``[components]``, the mean square of each projection.
        mean: ``[features]``, or zeros if the data was not centred.
    """

    directions: Array
    variances: Array
    mean: Array


@compiled
def pca(x: ArrayLike, *, components: int, center: bool = True) -> PrincipalComponents:
    """The leading eigenvectors of the scatter matrix of ``x``, ``[examples, features]``.

    ``center=False`` keeps the mean in, as rspamd does. Gradient: through ``eigh``'s rule.
    """
    x = wide(as_floating("pca", x))
    check_rank("pca", x, 2, layout="[examples, features]")
    if not len(x) or not 0 < components <= x.shape[1]:
        raise ValueError(f"pca: x of shape {x.shape} cannot give components={components}.")
    mean = reduce_mean(x, axis=0) if center else jnp.zeros(x.shape[1], x.dtype)
    centred = subtract(x, mean)
    values, vectors = eigh(divide(gemm(centred, centred, transpose_a=True), len(x)))
    return PrincipalComponents(vectors.T[::-1][:components], values[::-1][:components], mean)
