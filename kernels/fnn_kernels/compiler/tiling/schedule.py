"""Improves a plan: drops needless work, moves work out of loops, and fuses stores into nests."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from fnn_kernels.compiler.tiling import nodes
from fnn_kernels.compiler.tiling.nodes import BOOL, FALSE, ZERO, Memory, Node
from fnn_kernels.compiler.tiling.planner import Planner
from fnn_kernels.compiler.tiling.statements import (
    Control,
    Nest,
    Product,
    Statement,
    Store,
    accesses,
    flattened,
    reads,
    with_bodies,
    with_operands,
    writes,
)

_WORTH_KEEPING = 4  # The weight from which storing a formula beats computing it again.


def without_dead_stores(body: Sequence[Statement]) -> list[Statement]:
    """The statements that the outputs or the scratch depend on."""

    def alive(body: Sequence[Any]) -> list[Statement]:
        return [
            with_bodies(each, alive)
            for each in body
            if isinstance(each, Control)
            or (
                (each.memory.kind != "local" or each.memory in read)
                and FALSE not in getattr(each, "conditions", ())
            )
        ]

    read = reads(*body)
    kept = alive(body)
    return kept if reads(*kept) == read else without_dead_stores(kept)


def schedule(planner: Planner, body: Sequence[Statement]) -> list[Statement]:
    """The same work, as nests. The planner supplies any more memory that is needed."""
    writers = collections.Counter(getattr(each, "memory", None) for each in flattened(*body))
    once = {m for m, count in writers.items() if m and m.kind == "local" and count == 1}
    return _fused(_hoisted(_forwarded(body, once), once), planner, once)


def _forwarded(statements: Sequence[Statement], once: set[Memory]) -> list[Statement]:
    """Reads the source of each snapshot in its place, if that does not change in between."""
    body, done = list(statements), []
    while body:
        copy: Any = body.pop(0)
        is_copy = isinstance(copy, Store) and copy.memory in once and copy.fills
        # A copy of an input, or a transposed one, is there for its layout.
        if is_copy and _is_snapshot(copy, once) and (rest := _without_copy(copy, body)) is not None:
            body = rest
        else:
            done.append(with_bodies(copy, lambda inner: _forwarded(inner, once)))
    return done


def _is_snapshot(copy: Store, once: set[Memory]) -> bool:
    source = copy.value
    return source.op == "load" and source.params.kind != "input" and source.params not in once


def _without_copy(copy: Store, later: Sequence[Any]) -> list[Statement] | None:
    readers = [place for place, each in enumerate(later) if copy.memory in reads(each)]
    if not readers:
        return None
    users, sources = later[: readers[-1] + 1], copy.value.reads
    products = (each for each in flattened(*users) if isinstance(each, Product))
    if writes(*users[:-1]) & sources or copy.memory in reads(*products):
        return None

    def forward(node: Node) -> Node:
        if node.op != "load" or node.params is not copy.memory:
            return node
        return nodes.substitute(copy.value, dict(zip(copy.indices, node.indices, strict=True)))

    changed = [
        with_operands(each, lambda x: nodes.rewrite(x, forward)) if place in readers else each
        for place, each in enumerate(users)
    ]
    last = changed[-1]
    if writes(last) & sources and not (isinstance(last, Store) and _in_step([last], last.memory)):
        return None
    return [*changed, *later[len(users) :]]


def _in_step(stores: Sequence[Store], memory: Memory) -> bool:
    """Whether at each position these stores touch one element of the memory, which is its own."""
    places = {indices for each, indices in accesses(*stores) if each is memory}
    return len(places) == 1 and all(s.is_plain for s in stores if s.memory is memory)


def _hoisted(statements: Sequence[Statement], once: set[Memory]) -> list[Statement]:
    """Moves whatever is the same on every trip in front of its loop."""
    done: list[Statement] = []
    for statement in statements:
        statement = with_bodies(statement, lambda inner: _hoisted(inner, once))
        if isinstance(statement, Control) and statement.kind == "for":
            changing, kept = writes(statement), []
            for inner in statement.bodies[0]:
                if (
                    isinstance(inner, Store | Product)
                    and inner.memory in once
                    and not reads(inner) & changing
                    and not any(statement.counter in node.free for node in inner.operands)
                ):
                    done.append(inner)
                    changing.remove(inner.memory)
                else:
                    kept.append(inner)
            statement = statement._replace(bodies=(kept,))
        done.append(statement)
    return done


def _fused(statements: Sequence[Statement], planner: Planner, once: set[Memory]) -> list[Statement]:
    done: list[Any] = []
    for statement in statements:
        if isinstance(statement, Store):
            _join(done, statement)
        else:
            done.append(with_bodies(statement, lambda inner: _fused(inner, planner, once)))
    _share(done, planner, once)
    return done


def _join(body: list[Any], store: Store) -> None:
    """Puts a store in a nest along the same axes, as far as the order of its accesses allows."""
    read, earliest, hosts = reads(store), len(body), []
    while earliest and isinstance(nest := body[earliest - 1], Nest):
        written = writes(nest)
        clashes = read & written | {store.memory} & (written | reads(nest))
        together = (*nest.stores, store)
        if nest.stores[0].axes == store.axes and all(_in_step(together, m) for m in clashes):
            hosts.append(earliest - 1)
        if clashes:
            break
        earliest -= 1
    # Others wait for a local, so it goes early. An output joins the last pass over its data.
    is_awaited = store.memory.kind == "local"
    if hosts:
        host = hosts[-1 if is_awaited else 0]
        body[host] = Nest((*body[host].stores, store))
    else:
        body.insert(earliest if is_awaited else len(body), Nest((store,)))


def _share(body: list[Any], planner: Planner, once: set[Memory]) -> None:
    """Has the first nest that computes a costly formula store it for those that follow."""
    first: dict[Node, int] = {}  # Where each formula is computed.
    kept: dict[Node, Node] = {}  # The load that replaces a formula.

    def is_shared(node: Node) -> bool:
        return node in first and nodes.weight(node) >= _WORTH_KEEPING

    def with_kept(stores: Sequence[Store]) -> tuple[Store, ...]:
        def replace(root: Node) -> Node:
            return nodes.rewrite(root, lambda node: kept.get(node, node))

        return tuple(store._replace(value=replace(store.value)) for store in stores)

    for place, statement in enumerate(body):
        if isinstance(statement, Nest):
            stores = with_kept(statement.stores)
            values = nodes.walk((s.value for s in stores), lambda x: () if is_shared(x) else x.args)
            for node in filter(is_shared, values):
                source = body[first[node]].stores
                keeper = _keeper(planner, node, source[0].axes, body[: place + 1])
                body[first[node]] = Nest((keeper, *source))
                kept[node] = nodes.load(keeper.memory, keeper.indices)
            body[place] = Nest(stores := with_kept(stores))
            for node in nodes.walk(store.value for store in stores):
                if (
                    node.args
                    and node.axes == set(stores[0].axes)
                    and node.dtype not in (BOOL, ZERO.dtype)
                ):
                    first.setdefault(node, place)
            for store in stores:
                # A value that repeats along an axis is also used by nests that lack that axis.
                is_whole = store.fills and store.value.axes == set(store.axes)
                if store.memory in once and is_whole and nodes.weight(store.value) > 1:
                    kept[store.value] = nodes.load(store.memory, store.indices)
        written = writes(statement)
        for node in [node for node in first if node.reads & written]:
            del first[node]
        for node, load in list(kept.items()):
            if node.reads & written or (load.params.kind == "output" and load.params in written):
                del kept[node]


def _keeper(planner: Planner, node: Node, axes: tuple[Node, ...], body: Sequence[Any]) -> Store:
    """The store that keeps a formula for the last of these statements.

    If that ends by writing an output that nothing has touched yet, the formula waits there.
    """
    *earlier, last = flattened(*body)
    if (
        isinstance(last, Store)
        and last.memory in planner.unshared - reads(*body) - writes(*earlier)
        and (last.axes, last.memory.dtype, last.conditions) == (axes, node.dtype, ())
        and last.is_plain
        and not any(index.reads for index in last.indices)
    ):
        return last._replace(value=node)
    return Store(axes, planner.memory("local", [x.high + 1 for x in axes], node.dtype), axes, node)


def with_prefetches(
    statements: Sequence[Statement], distances: Mapping[Memory, int]
) -> list[Statement]:
    """Keeps memory busy during the passes that find their block in the cache.

    Such a pass fetches each array at its ``distances`` past the block: ahead for the next block's
    inputs, and at 0 for this block's outputs.
    """
    body = [with_bodies(s, lambda inner: with_prefetches(inner, distances)) for s in statements]
    passes = collections.defaultdict(list)
    for place, statement in enumerate(body):
        if isinstance(statement, Nest) and statement.stores[0].axes:
            passes[statement.stores[0].axes].append(place)
    for axes, places in passes.items():
        waiting = dict(distances)
        for turn, place in enumerate(places):
            for memory, indices in accesses(body[place]):
                address = memory.address(indices)
                hosts = places[turn + 1 :] if memory.kind == "input" else places[:turn]
                is_streamed = (
                    address.axes == set(axes) and nodes.terms(address)[0].get(axes[-1]) == 1
                )
                if memory in waiting and hosts and is_streamed and not address.reads:
                    # The first and last passes already have a stream of their own.
                    host = min(
                        hosts[::-1],
                        key=lambda i: len(body[i].ahead) + (i in (places[0], places[-1])),
                    )
                    fetch = memory, nodes.plus(address, waiting.pop(memory))
                    body[host] = body[host]._replace(ahead=(*body[host].ahead, fetch))
    return body
