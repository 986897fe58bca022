"""How slow work reports its progress, and what it left out, without knowing who is watching."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")

# Unless the program sets up logging, Python prints its warnings on standard error.
log = logging.getLogger("functional_nn")

# Whoever draws the progress bar, as a function like `start_stage`.
watcher: ContextVar[Callable[[str], Callable[[float], None]] | None] = ContextVar(
    "watcher", default=None
)


def start_stage(description: str) -> Callable[[float], None]:
    """Names the work in hand, and returns a function that takes the fraction done."""
    start = watcher.get()
    return start(description) if start else lambda fraction: None


def track(items: Iterable[_Item], description: str, total: int | None = None) -> Iterator[_Item]:
    """Yields ``items``, and moves the progress bar if there is one.

    ``total`` is needed only if they have no length.
    """
    if total is None:
        assert isinstance(items, Sized)
        total = len(items)
    advance = start_stage(description)
    for done, item in enumerate(items, 1):
        yield item
        advance(done / total)
