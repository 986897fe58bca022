"""A Flax module as named, plain arrays, which `jax.jit` takes far faster than `nnx.jit` does."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from flax import nnx

from functional_nn.rewrite._freeze import freeze

Arrays = dict[str, Any]
Precision = Literal["float32", "bfloat16", "int8"]

_precision: ContextVar[Precision] = ContextVar("precision", default="float32")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", np.float32), jax.dtypes.prng_key)


def key_as_data(leaf: Any) -> Any:
    """A random key's integers, or any other array as it is."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def data_as_key(leaf: Any, like: Any) -> Any:
    """Undoes :func:`key_as_data`, given the type that it had."""
    return jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf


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
        self._key_types = {name: jax.typeof(x) for name, x in leaves.items() if _is_key(x)}
        self.names = list(leaves)
        self.parameter_names = list(_named(nnx.filter_state(state, nnx.Param)))
        self._frozen = tuple(frozen)
        for pattern in self._frozen:
            if not any(_lies_in(name, [pattern]) for name in self.names):
                parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in self.names))
                raise ValueError(f"Cannot freeze {pattern!r}: the model's parts are {parts}.")
        self.frozen_names = {name for name in self.names if _lies_in(name, self._frozen)}
        self.learning_names = [n for n in self.parameter_names if n not in self.frozen_names]
        if self._frozen and not self.learning_names:
            raise ValueError(f"Freezing {', '.join(self._frozen)} leaves nothing to train.")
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
        return {name: key_as_data(leaves[name]) for name in self.names}

    def model(self, arrays: Mapping[str, Any], *, training: bool = False) -> Any:
        """A new module that holds ``arrays``."""
        leaves = [data_as_key(arrays[name], self._key_types.get(name)) for name in self.names]
        model = nnx.merge(self._graph, self._tree.unflatten(leaves))
        (model.train if training else model.eval)()
        if training and self._frozen:
            for path, module in nnx.iter_modules(model):
                if _lies_in(".".join(map(str, path)), self._frozen):
                    module.eval()
        return model


class _Opened(NamedTuple):
    """A model as it last was. Taking one apart costs far more than predicting a row with it."""

    holders: list[Any]
    contents: list[Any]
    flat: FlatModel
    arrays: Arrays
    frozen: dict[Any, Callable[..., Any]]


_opened: dict[int, _Opened] = {}  # By the model's id, for as long as it lives.


@contextmanager
def predicting_in(precision: Precision) -> Iterator[None]:
    """Sets the precision of the functions that :func:`jit_model` makes meanwhile."""
    if precision not in get_args(Precision):
        raise ValueError(f"precision={precision!r}: choose from {', '.join(get_args(Precision))}.")
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def jit_model(function: Callable[..., Any], model: nnx.Module) -> Callable[..., Any]:
    """``function(model, *arrays)`` compiled, with the model's present weights, for evaluation.

    The program is kept for as long as ``function`` and the model's structure are the same.
    """
    opened, precision = _open(model), _precision.get()
    if precision == "float32":
        return partial(_call, function, opened.flat, opened.arrays)
    if (function, precision) not in opened.frozen:
        bound = partial(function, opened.flat.model(opened.arrays))
        opened.frozen[function, precision] = freeze(bound, precision=precision)
    return opened.frozen[function, precision]


def _open(model: nnx.Module) -> _Opened:
    last = _opened.get(id(model))
    if last:
        now = _contents(last.holders)
        if len(now) == len(last.contents) and all(map(operator.is_, now, last.contents)):
            return last
    else:
        weakref.finalize(model, _opened.pop, id(model), None)
    holders: list[Any] = []
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable | list | dict | nnx.Pytree):
            holders.append(vars(node) if isinstance(node, nnx.Pytree) else node)
    flat = FlatModel(model)
    _opened[id(model)] = _Opened(holders, _contents(holders), flat, flat.arrays(model), {})
    return _opened[id(model)]


def _contents(holders: list[Any]) -> list[Any]:
    """Every attribute, item and weight. Any change to the model replaces one of them."""
    contents: list[Any] = []
    for holder in holders:
        if isinstance(holder, nnx.Variable):
            contents += jax.tree.leaves(holder.get_raw_value())
        else:
            contents += holder.values() if isinstance(holder, dict) else holder
    return contents


@partial(jax.jit, static_argnums=(0, 1))
def _call(function: Callable[..., Any], flat: FlatModel, arrays: Arrays, *arguments: Any) -> Any:
    return function(flat.model(arrays), *arguments)


def jit_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """``jax.jit`` for a function that runs once, so that compiling it is most of its time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def to_host(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies, which outlive a step that donates the originals."""
    return {name: np.array(array, order="C") for name, array in arrays.items()}
