"""A Flax module as named, plain arrays, which `jax.jit` takes far faster than `nnx.jit` does."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

Arrays = dict[str, Any]


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", np.float32), jax.dtypes.prng_key)


def _named(state: Any) -> Arrays:
    return {
        ".".join(str(part.key) for part in path if hasattr(part, "key")): leaf
        for path, leaf in jax.tree.flatten_with_path(state)[0]
    }


def _lies_in(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in patterns)


class FlatModel:
    """The structure of a model, without its arrays. Random keys travel as their integer data.

    Args:
        model: The module.
        frozen: Names or patterns of modules and parameters that do not learn. Such a module stays
            in evaluation mode.
    """

    def __init__(self, model: nnx.Module, frozen: Iterable[str] = ()) -> None:
        self._graph, state = nnx.split(model)
        leaves = _named(state)
        self._tree: Any = jax.tree.structure(state)
        self._key_types = {name: leaf.dtype for name, leaf in leaves.items() if _is_key(leaf)}
        self.names = list(leaves)
        self.parameter_names = list(_named(nnx.filter_state(state, nnx.Param)))
        self._frozen = tuple(frozen)
        for pattern in self._frozen:
            if not any(_lies_in(name, [pattern]) for name in self.names):
                parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in self.names))
                raise ValueError(f"Cannot freeze {pattern!r}: the model's parts are {parts}.")
        self.frozen_names = {name for name in self.names if _lies_in(name, self._frozen)}
        self.learning_names = [n for n in self.parameter_names if n not in self.frozen_names]
        statistics = _named(nnx.filter_state(state, nnx.BatchStat))
        self.has_batch_statistics = bool(statistics.keys() - self.frozen_names)
        # Given a share of a batch under `shard_map`, such a model draws what it would for the whole
        # of it. A subclass may draw more, so it must say so for itself.
        splits_batches = vars(type(model)).get("splits_batches", False)
        self.can_split_batches = splits_batches and not self.has_batch_statistics

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FlatModel) and (self._graph, self._tree) == (
            other._graph,
            other._tree,
        )

    def __hash__(self) -> int:
        return hash(tuple(self.names))

    def arrays(self, model: nnx.Module) -> Arrays:
        """The parameters and other state of ``model``, which has this structure."""
        leaves = _named(nnx.state(model))
        return {
            name: jax.random.key_data(leaves[name]) if name in self._key_types else leaves[name]
            for name in self.names
        }

    def model(self, arrays: Mapping[str, Any], *, training: bool = False) -> Any:
        """A new module that holds ``arrays``."""
        leaves = [
            jax.random.wrap_key_data(arrays[name], dtype=self._key_types[name])
            if name in self._key_types
            else arrays[name]
            for name in self.names
        ]
        model = nnx.merge(self._graph, self._tree.unflatten(leaves))
        (model.train if training else model.eval)()
        if training and self._frozen:
            for path, module in nnx.iter_modules(model):
                if _lies_in(".".join(map(str, path)), self._frozen):
                    module.eval()
        return model


def jit_model(function: Callable[..., Any], model: nnx.Module) -> Callable[..., Any]:
    """``function(model, *arrays)`` compiled, with the model's present weights, for evaluation.

    The program is kept for as long as ``function`` and the model's structure are the same.
    """
    flat = FlatModel(model)
    return partial(_call, function, flat, flat.arrays(model))


@partial(jax.jit, static_argnums=(0, 1))
def _call(function: Callable[..., Any], flat: FlatModel, arrays: Arrays, *arguments: Any) -> Any:
    return function(flat.model(arrays), *arguments)


def jit_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """``jax.jit`` for a function that runs once, so that compiling it is most of its time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def to_host(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies, which outlive a step that donates the originals."""
    return {name: np.array(array, order="C") for name, array in arrays.items()}
