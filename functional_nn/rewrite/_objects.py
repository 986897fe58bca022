"""The Python objects that a function can reach, for keeping their changes and for copying them.

Flattening them as pytrees would sort their dicts, part their shared members and lose their
identities. So they are read and written in place, through their items and attributes.
"""

import collections
import contextlib
import functools
import inspect
import os
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np
from flax.nnx.tracers import TraceState
from jax import Array
from jax.extend.core import find_top_trace

T = TypeVar("T")

_ATOMS = (
    *(str, bytes, int, float, complex, type(None), type, types.ModuleType, types.CodeType),
    *(types.FrameType, types.TracebackType, np.ndarray, np.generic, Array, TraceState),
)
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


@functools.lru_cache(maxsize=4096)
def _slots(kind: type) -> list[Any]:
    members = (each for base in kind.__mro__ for each in vars(base).values())
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a user's function mentions. A library's would lead everywhere."""

    def names(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            yield from names(inner) if isinstance(inner, types.CodeType) else ()

    if function.__code__.co_filename.startswith(_LIBRARIES):
        return {}
    known = function.__globals__
    return {name: known[name] for name in names(function.__code__) if name in known}


def _places(holder: Any) -> Iterator[tuple[Any, Callable[[Any, Any], None]]]:
    """Each value that ``holder`` has, with a function ``put(holder, value)`` that replaces it."""

    def put_item(base: Any, key: Any) -> Callable[[Any, Any], None]:
        return lambda holder, value: base.__setitem__(holder, key, value)

    def put_in(namespace: Callable[[Any], Any], key: str) -> Callable[[Any, Any], None]:
        return lambda holder, value: namespace(holder).__setitem__(key, value)

    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield holder.cell_contents, lambda cell, value: setattr(cell, "cell_contents", value)
        return
    if isinstance(holder, types.FunctionType):
        for name, value in _named_globals(holder).items():
            yield value, put_in(lambda function: function.__globals__, name)
        for name in ("__defaults__", "__kwdefaults__"):
            yield getattr(holder, name), vars(types.FunctionType)[name].__set__
        yield holder.__closure__, lambda function, cells: None
        return
    if isinstance(holder, dict):
        yield from ((value, put_item(dict, key)) for key, value in list(dict.items(holder)))
    elif isinstance(holder, list):
        yield from ((x, put_item(list, i)) for i, x in enumerate(holder) if type(x) is not int)
    for slot in _slots(cast(Any, type(holder))):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            yield slot.__get__(holder), slot.__set__
    if type(holder).__dictoffset__:
        yield from ((value, put_in(vars, name)) for name, value in list(vars(holder).items()))


def _is_immutable(value: Any) -> bool:
    return isinstance(value, tuple | types.MethodType | functools.partial)


def _leaves(value: Any) -> Iterator[Any]:
    """``value``, or what it holds if it is immutable."""
    found: list[Any] = []
    _mapped(value, lambda leaf: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return iter(found)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """``change(value)``. An immutable is entered, and rebuilt if a member changes."""
    if not _is_immutable(value):
        return change(value)
    if isinstance(value, types.MethodType):
        old: Any = value.__func__, value.__self__
    elif isinstance(value, functools.partial):
        old = value.func, value.args, tuple(value.keywords.items())
    else:
        old = value
    new = [_mapped(member, change) for member in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, types.MethodType):
        return types.MethodType(*new)
    if isinstance(value, functools.partial):
        return type(value)(new[0], *new[1], **dict(new[2]))
    return tuple.__new__(type(value), new)


class Reachable:
    """All that can be reached from some roots, through containers, attributes and closures.

    Attributes:
        places: For each object that holds others, by its id: it, and what `_places` gave.
        atoms: Arrays, and whatever else is not looked into.
    """

    def __init__(self, roots: list[Any]) -> None:
        self.places: dict[int, tuple[Any, list[tuple[Any, Callable[[Any, Any], None]]]]] = {}
        self.atoms: dict[int, Any] = {}
        pending = [roots]
        while pending:
            holder = pending.pop()
            if issubclass(type(holder), (*_ATOMS, jax.core.Tracer)):
                self.atoms[id(holder)] = holder
            elif id(holder) not in self.places:
                places = list(_places(holder))
                self.places[id(holder)] = holder, places
                pending.extend(leaf for value, _ in places for leaf in _leaves(value))

    def of_type(self, kind: Any) -> list[Any]:
        return [atom for atom in self.atoms.values() if isinstance(atom, kind)]

    def replace(self, new: dict[int, Any]) -> None:
        """Wherever an object is held whose id is in ``new``, puts its value there."""
        for holder, places in self.places.values():
            for value, put in places:
                if (changed := _mapped(value, lambda x: new.get(id(x), x))) is not value:
                    put(holder, changed)


def traced_in_place(function: Callable[[], T], run: Callable[[Any], list[Array]]) -> T:
    """``function()``, by tracing it and having ``run`` evaluate its closed jaxpr.

    Each tracer that it returns, or leaves in an object, is then replaced by its value.
    """
    roots: list[Any] = [function, None]
    before = Reachable(roots)
    # An NNX object may change only under the trace that it belongs to. It is lent to ours.
    lent = [state for state in before.of_type(TraceState) if state.is_valid()]
    found: list[Any] = []

    def leftovers() -> list[Array]:
        _claim(lent)
        roots[1] = function()
        after = Reachable([roots, *(holder for holder, _ in before.places.values())])
        lent.extend(state for state in after.of_type(TraceState) if state.is_valid())
        trace = find_top_trace(())
        tracers = [x for x in after.of_type(jax.core.Tracer) if x._trace is trace]
        found.extend([after, tracers])
        return tracers

    try:
        results = run(jax.make_jaxpr(leftovers)())
    except BaseException:
        _restore_arrays(before)
        raise
    finally:
        _claim(lent)
    after, tracers = found
    after.replace(dict(zip(map(id, tracers), results, strict=True)))
    return roots[1]


def _claim(states: list[TraceState]) -> None:
    for state in states:
        TraceState.__init__(state)


def _restore_arrays(before: Reachable) -> None:
    """Takes back a failed trace's updates, which hold tracers that will never have values."""
    for holder, places in before.places.values():
        for value, put in places:
            if isinstance(value, Array):
                put(holder, value)


def snapshot(function: T) -> T:
    """A copy of ``function`` with its own arrays, and its own of whatever holds one."""
    reachable = Reachable(roots := [function])
    copies: dict[int, Any] = {}
    with jax.core.eval_context():
        for x in reachable.of_type(Array | np.ndarray):
            if isinstance(x, np.ndarray):
                copies[id(x)] = x if isinstance(x, np.memmap) and x.mode == "r" else x.copy()
            elif not isinstance(x, jax.core.Tracer) and not x.is_deleted():
                copies[id(x)] = jax.device_put(x, may_alias=False)
        copies.update({id(state): TraceState() for state in reachable.of_type(TraceState)})

    holders: dict[int, list[int]] = {}
    for number, (_, places) in reachable.places.items():
        for leaf in (leaf for value, _ in places for leaf in _leaves(value)):
            holders.setdefault(id(leaf), []).append(number)
    pending, copied = list(copies), {id(roots)}
    while pending:
        fresh = set(holders.get(pending.pop(), ())) - copied
        copied |= fresh
        pending += fresh

    originals = [reachable.places[number][0] for number in copied]
    blanks = {}
    # A function is made from its cells, and a compiled function gives way to the one that it wraps.
    for holder in sorted(originals, key=lambda x: isinstance(x, types.FunctionType)):
        with contextlib.suppress(TypeError):
            copies[id(holder)] = blanks[id(holder)] = _blank(holder, copies)
    for holder in originals:
        inner = holder
        while id(inner) not in blanks and hasattr(inner, "__wrapped__"):
            inner = inner.__wrapped__
        copies[id(holder)] = blanks.get(id(inner), holder)
    for number, blank in blanks.items():
        for value, put in reachable.places[number][1]:
            put(blank, _mapped(value, lambda x: copies.get(id(x), x)))
    return copies[id(roots)][0]


def _blank(holder: Any, copies: dict[int, Any]) -> Any:
    """An object like ``holder``, ready for its places to be filled. Raises `TypeError` if none."""
    if isinstance(holder, types.CellType):
        return types.CellType()
    if isinstance(holder, types.FunctionType):
        cells = tuple(copies.get(id(cell), cell) for cell in holder.__closure__ or ())
        known = dict(holder.__globals__) if _named_globals(holder) else holder.__globals__
        return types.FunctionType(holder.__code__, known, holder.__name__, None, cells)
    kind = type(holder)
    if isinstance(holder, list):
        blank = list.__new__(kind)
        list.extend(blank, holder)
    elif isinstance(holder, dict):
        blank = dict.__new__(kind)
        base = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        for key in holder:
            base.__setitem__(blank, key, None)
    else:
        blank = object.__new__(kind)
    return blank


def wrapper_of(fn: Any, op: str) -> Callable[[T], T]:
    """Like `functools.wraps`, but without ``__wrapped__``, which misleads Equinox into warning."""
    if not callable(fn):
        raise TypeError(f"{op}: fn must be callable, but is of type {type(fn).__name__}.")

    def named(wrapper: Any) -> Any:
        del functools.update_wrapper(wrapper, fn, updated=()).__wrapped__
        with contextlib.suppress(ValueError, TypeError):  # Not every callable has one.
            wrapper.__signature__ = inspect.signature(fn)
        return wrapper

    return named
