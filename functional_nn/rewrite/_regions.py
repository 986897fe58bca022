"""Groups the links of chains into regions, each of which one pass over memory can compute."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from functional_nn.rewrite._chains import Chains, Link, Use
from functional_nn.rewrite._graph import is_view
from functional_nn.rewrite._jaxprs import variables
from functional_nn.rewrite._products import Product

_MOST_MEMBERS = 96  # Bounds the time to compile a pass, and the registers that it needs.


@dataclasses.dataclass(eq=False)
class Region:
    """Some links over the same elements, or else one equation of any other kind.

    Attributes:
        members: The variables that it can give, in the order of the program.
        size: How many elements its pass runs over, or 0 if it is not made of links.
        width: The length of the rows that it reduces, if it reduces any.
        product: The matrix product that it is, or that it finishes.
        bits: One bit for each region that was merged into this one.
        ancestors: The bits of all the regions that must run before it.
        inputs: The regions that it reads.
        apart: Those of them whose results it can read only once they are complete.
    """

    members: list[Any]
    first: int
    size: int = 0
    width: int | None = None
    product: Product | None = None
    bits: int = 0
    ancestors: int = 0
    inputs: set["Region"] = dataclasses.field(default_factory=set)
    apart: set["Region"] = dataclasses.field(default_factory=set)
    merged_into: "Region | None" = None

    @property
    def root(self) -> "Region":
        return self.merged_into.root if self.merged_into else self

    def can_follow(self, other: "Region") -> bool:
        """Whether nothing has to run between ``other`` and this one."""
        between = {each.root for each in self.inputs} - {self, other}
        is_apart = any(each.root is other for each in self.apart)
        return not is_apart and not any(each.ancestors & other.bits for each in between)


class Regions:
    """A program's regions. A link joins those that it reads, and those that read what it does."""

    def __init__(self, chains: Chains, products: Sequence[Product]) -> None:
        self.chains = chains
        self._all: list[Region] = []
        self._of: dict[Any, Region] = {}
        self._last_reader: dict[Any, Region] = {}
        self._totals = {product.total: product for product in products if product.total}
        for equation in chains.graph.equations:
            y = equation.outvars[0] if equation.outvars else None
            if y in chains.links and y not in chains.transient:
                self._add_link(chains.links[y])
            elif y not in self._totals:
                self._add(equation.outvars, equation.invars)
            else:
                factors = self._totals[y].left, self._totals[y].right
                self._add([y], [chains.graph.source(x.atom) for x in factors])
        for product in filter(lambda product: product.takes_finish, products):
            self._finish(product)

    def __iter__(self) -> Iterator[Region]:
        return (region for region in self._all if region.size and not region.merged_into)

    def leaves(self, link: Link) -> list[Use]:
        """What a link reads, past any transient values."""
        found, pending = {}, list(link.uses)
        while pending:
            use = pending.pop()
            if variables([use.atom]) and use not in found:
                found[use] = not (use.is_whole and use.atom in self.chains.transient)
                pending += [] if found[use] else self.chains.links[use.atom].uses
        return [use for use, is_leaf in found.items() if is_leaf]

    def borrowed(self, region: Region) -> set[Any]:
        """Members of earlier passes that this one can work out again, without reading more."""
        links = self.chains.links

        def arrays_read(members: Collection[Any]) -> set[Any]:
            uses = (use for member in members for use in self.leaves(links[member]))
            return {use.atom for use in uses if use.is_whole}.difference(members)

        borrowed: set[Any] = set()
        for wanted in sorted(arrays_read(region.members), key=self.chains.graph.place):
            maker = self._of[wanted].root if wanted in links else None
            if not maker or maker.product or not maker.size == region.size == wanted.aval.size:
                continue
            steps = {wanted}
            while earlier := arrays_read(steps).intersection(maker.members):
                steps |= earlier
            own = {*region.members, *borrowed}
            if len(arrays_read(own | steps)) <= len(arrays_read(own)):
                borrowed |= steps
        return set() if region.product else borrowed

    def _add(self, members: list[Any], reads: Sequence[Any]) -> Region:
        region = Region(list(members), len(self._all), bits=1 << len(self._all))
        region.inputs = {self._of[x].root for x in variables(reads) if x in self._of}
        for each in region.inputs:
            region.ancestors |= each.ancestors | each.bits
        self._all.append(region)
        self._of.update(dict.fromkeys(members, region))
        return region

    def _add_link(self, link: Link) -> None:
        uses = self.leaves(link)
        region = self._add(link.equation.outvars, [use.atom for use in uses])
        region.size, region.width, near = link.size, link.width, []
        for use in uses:
            maker = self.chains.links.get(use.atom)
            if maker and not maker.is_total and maker.result == use.pattern:
                near.append(self._of[use.atom])
            elif maker:
                region.apart.add(self._of[use.atom])
        whole = [use.atom for use in uses if use.is_whole]
        for other in [*near, *filter(None, map(self._last_reader.get, whole))]:
            a, b = region.root, other.root
            fits = a.size == b.size and len({a.width, b.width} - {None}) < 2
            if a is not b and fits and len(a.members + b.members) <= _MOST_MEMBERS:
                self._merge(a, b)
        self._last_reader.update(dict.fromkeys(whole, region))

    def _finish(self, product: Product) -> None:
        """Gives the product the first elementwise region that reads its result."""
        y = product.result.atom
        if (source := self.chains.graph.source(y)) is not y:
            return
        readers = [y]
        for variable in readers:
            for equation in self.chains.graph.readers[variable]:
                result = equation.outvars[0] if equation.outvars else None
                if is_view(equation) or result in self.chains.transient:
                    readers.append(result)
                elif result in self.chains.links and self._try_finish(product, source, result):
                    return

    def _try_finish(self, product: Product, y: Any, member: Any) -> bool:
        region, links = self._of[member].root, self.chains.links
        if region.product or region.width or region.size != y.aval.size:
            return False
        if any(links[each].is_total for each in region.members):
            return False
        uses = (use for each in region.members for use in self.leaves(links[each]))
        if not all(use.is_whole for use in uses if use.atom is y):
            return False
        members = region.members
        if not self._merge(region, self._of[y].root):
            return False
        region.root.members, region.root.size, region.root.product = members, y.aval.size, product
        return True

    def _merge(self, a: Region, b: Region) -> bool:
        if not (a.can_follow(b) and b.can_follow(a)):
            return False
        a, b = sorted((a, b), key=lambda region: region.first)
        order = self._of
        a.members = sorted(a.members + b.members, key=lambda member: order[member].first)
        a.width, b.merged_into = a.width or b.width, a
        a.inputs |= b.inputs
        a.apart |= b.apart
        a.bits |= b.bits
        a.ancestors = (a.ancestors | b.ancestors) & ~a.bits
        for later in (each.root for each in self._all[a.first :]):
            if later.ancestors & a.bits:
                later.ancestors |= a.ancestors | a.bits
        return True
