"""Reading and writing model files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from flax import nnx
from fnn_kernels.files import write_atomically
from jax.typing import ArrayLike

from functional_nn.kann._conversion import Cost, convert
from functional_nn.kann._format import decode, encode
from functional_nn.kann._graph import FormatError, Graph, Role, Shape
from functional_nn.kann._network import Network
from functional_nn.kann._rspamd import (
    NormStats,
    compressed,
    decode_pca,
    decompressed,
    encode_pca,
    parse_norm_stats,
    unbundled,
)

MAX_BYTES = 2**28

File = str | PathLike[str]


def load(
    path: File | bytes,
    *,
    pca: File | bytes | ArrayLike | None = None,
    norm_stats: File | bytes | Mapping[str, Any] | None = None,
    max_bytes: int = MAX_BYTES,
    rngs: nnx.Rngs | None = None,
) -> Network:
    """A KANN or rspamd model as a Flax module, in evaluation mode.

    Args:
        path: A file or its bytes: plain `.kan`, a zstd frame around one, or an rspamd bundle.
        pca: rspamd's PCA matrix: a file or bytes as rspamd stores it, or a
            ``[network inputs, features]`` array. By default, the bundle's if it has one.
        norm_stats: How rspamd normalises the features: its JSON, as a file, as bytes or parsed.
            By default, the bundle's if it has any.
        max_bytes: The largest file to accept, before or after decompression.
        rngs: The source of dropout masks and samples in training mode.

    Raises:
        FormatError: The file is damaged, of another format, or past a limit.
    """
    with _reading(path):
        bundle = unbundled(_read(path, max_bytes))
        graph, weights = decode(decompressed(bundle.network, max_bytes))
    matrix: Any = bundle.pca if pca is None else pca
    if isinstance(matrix, str | PathLike | bytes):
        with _reading(path if pca is None else matrix):
            matrix = decode_pca(_read(matrix, max_bytes))
    if matrix is not None:
        matrix = np.asarray(matrix, np.float32)
        _check_pca(graph, matrix.shape)
    stats = bundle.norm_stats
    with _reading(norm_stats):
        if isinstance(norm_stats, Mapping):
            stats = parse_norm_stats(msgspec.convert, norm_stats)
        elif norm_stats is not None:
            stats = parse_norm_stats(msgspec.json.decode, _read(norm_stats, max_bytes))
    network = Network(graph, weights, matrix, stats, nnx.Rngs(0) if rngs is None else rngs)
    if stats:
        _check_norm_stats(stats, network.input_shape)
    return network


def save(
    model: nnx.Module | Sequence[Any],
    path: File,
    *,
    input_shape: Shape | None = None,
    cost: Cost | None = None,
    pca: File | None = None,
    norm_stats: File | None = None,
) -> None:
    """Writes a `.kan` file that KANN loads, in a zstd frame if ``path`` ends in ``.zst``.

    Args:
        model: A network from `load`, or a sequence of our own layers. Those get KANN's layout:
            channels first, and time before batch.
        path: The file to write. One that exists is replaced only once the new one is complete.
        input_shape: For our own layers, one example's shape, channels last and without a time
            axis. Needed only if neither the model nor its first layer tells it.
        cost: For our own layers, the cost that KANN would go on training with. "mse", the
            default, leaves the output as it is. "ce_multi", "ce_bin" and "ce_bin_neg" end the
            network in a softmax, a sigmoid and a tanh.
        pca: Where to write the PCA matrix of a network that has one, as rspamd stores it.
        norm_stats: Likewise, where to write its normalisation.

    Raises:
        ValueError: KANN cannot compute one of the layers. Nothing is written.
    """
    parts = side_files(model)
    paths = {"pca": pca, "norm_stats": norm_stats}
    for name, place in paths.items():
        if place is None and name in parts:
            raise ValueError(
                f"kann.save: a .kan file has no room for this model's {name}. Pass {name}=PATH."
            )
        if place is not None and name not in parts:
            raise ValueError(f"kann.save: {name}= was given, but the model has none.")
    if isinstance(model, Network):
        if cost is not None or input_shape is not None:
            raise ValueError("kann.save: a loaded network keeps its own cost and input shape.")
        data = encode(model.graph, model.weights())
    else:
        data = encode(*convert(model, input_shape, cost or "mse"))
    for name, place in paths.items():
        if place is not None:
            write_atomically(Path(place), parts[name])
    write_atomically(Path(path), compressed(data) if Path(path).suffix == ".zst" else data)


def side_files(model: Any) -> dict[str, bytes]:
    """What rspamd stores beside a network, by the keyword that `load` and `save` have for it."""
    parts = {}
    if isinstance(model, Network) and model.pca is not None:
        parts["pca"] = compressed(encode_pca(np.asarray(model.pca[...])))
    if isinstance(model, Network) and (stats := model.norm_stats):
        parts["norm_stats"] = msgspec.json.encode(stats)
    return parts


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        name = source if isinstance(source, str | PathLike) else "the data"
        raise FormatError(f"kann.load: cannot read {name}: {error}.") from None


def _read(source: File | bytes, max_bytes: int) -> bytes:
    if not isinstance(source, bytes):
        if (size := Path(source).stat().st_size) > max_bytes:
            raise FormatError(f"it has {size} bytes, and the limit is {max_bytes}")
        source = Path(source).read_bytes()
    return decompressed(source, max_bytes)


def _check_norm_stats(stats: NormStats, shape: Shape) -> None:
    if stats.mode == "zscore" and len(stats.mean) != prod(shape):
        raise FormatError(
            f"kann.load: norm_stats describes {len(stats.mean)} features, but the model takes "
            f"{prod(shape)}. If its rule has a PCA matrix, pass that too."
        )


def _check_pca(graph: Graph, shape: Shape) -> None:
    inputs = graph.shapes[graph.find(Role.INPUT, None)][1:]
    if len(shape) != 2 or inputs != shape[:1]:
        raise ValueError(
            f"kann.load: the PCA matrix has shape {shape}, but needs one row for each of the "
            f"network's inputs, which have shape {inputs}."
        )
