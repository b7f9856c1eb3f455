"""Finds the GEMM regions that could share a launch, and brings them together in the order of execution."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from matweld.fusion.grouped import Concat
from matweld.fusion.ir import Accumulate, Alias, Arrange, Foreign, Graph, Node, viewed
from matweld.fusion.partition.memory import Footprint, allowed_bytes, peak_bytes
from matweld.fusion.partition.regions import GemmRegion, Leftover, ReductionRegion, Work

MAX_PARTS = 4  # of one launch; each adds a copy of the main loop
MAX_BETWEEN = 3  # other GEMMs that a region may overtake, since its results then take memory for longer


def shared_side(first: GemmRegion, second: GemmRegion) -> int | None:
    """0 if the regions multiply the same A, and 1 if the same B. In a sum, that is an operand of the last product."""
    if any(x.is_dual or x.products[0].groups or not x.depth for x in (first, second)):
        return None
    one, other = first.products[-1], second.products[-1]
    if len(first.products) != len(second.products) or first.depth != second.depth:
        return None
    other = other.moved(one.k_axis)
    return 0 if one.a.equals(other.a) else 1 if one.b.equals(other.b) else None


def with_siblings_together(work: Sequence[Work], graph: Graph) -> list[list[Work]]:
    """The same work in runs. One of several has regions that share an operand, and of which none needs another."""
    runs: list[list[Work]] = []
    needs: dict[Work, set[Work]] = {}
    fits = functools.cache(lambda: _memory_check(work, graph))
    for number, item in enumerate(work):
        for place in _nearby_siblings(item, runs):
            needs = needs or _dependences(work, graph)
            wanted, before = set(needs[item]), list[list[Work]]()
            for run in reversed(runs[place + 1 :]):
                if wanted.intersection(run):
                    before.insert(0, run)
                    wanted.update(*(needs[x] for x in run))
            moved = [*runs[:place], *before, [*runs[place], item], *(x for x in runs[place + 1 :] if x not in before)]
            if wanted.isdisjoint(runs[place]) and fits()([*itertools.chain(*moved), *work[number + 1 :]]):
                runs = moved
                break
        else:
            runs.append([item])
    return runs


def _nearby_siblings(item: Work, runs: list[list[Work]]) -> Iterator[int]:
    if not isinstance(item, GemmRegion):
        return
    passed = 0
    for place in reversed(range(len(runs))):
        if run := [x for x in runs[place] if isinstance(x, GemmRegion)]:
            sides = {shared_side(run[0], other) for other in (*run[1:], item)}
            if len(run) < MAX_PARTS and sides in ({0}, {1}):
                yield place
            if (passed := passed + 1) > MAX_BETWEEN:
                return


def _memory_check(work: Sequence[Work], graph: Graph) -> Callable[[Sequence[Work]], bool]:
    """Whether another order of the work needs little more memory than this one."""
    makes = {item: {x: math.prod(x.shape) * x.dtype.itemsize for x in _stored_by(item)} for item in work}
    stored = {node for own in makes.values() for node in own}
    held: dict[Node, set[Node]] = {}  # the stored values that a reader of the node needs
    for node in graph.nodes:
        args = node.args[:1] if isinstance(node, Accumulate) else node.args
        held[node] = {node} if node in stored else {x for arg in args for x in held.get(arg, ())}

    def reads(nodes: Sequence[Node]) -> list[Node]:
        return [x for node in nodes for x in held.get(node, [node])]

    steps = {x: Footprint(makes[x], reads(x.node.args if isinstance(x, Leftover) else x.inputs)) for x in work}
    end = Footprint({}, reads(graph.outputs))
    most = allowed_bytes([*steps.values(), end])
    return lambda order: peak_bytes([*map(steps.__getitem__, order), end]) <= most


def _stored_by(item: Work) -> list[Node]:
    if isinstance(item, Leftover):
        node = item.node
        copies_part = isinstance(node, Arrange) and math.prod(node.shape) < math.prod(viewed(node).shape)
        return [node] if copies_part or not isinstance(node, Alias | Concat) else []
    reductions = item.reductions if isinstance(item, GemmRegion) else ()
    outputs = (use.node for use in item.outputs if not isinstance(use.node, Accumulate))  # which is added in place
    return [*outputs, *(x.exponentials for x in reductions if x.exponentials)]


def _made_by(item: Work) -> list[Node]:
    if isinstance(item, Leftover):
        return [item.node]
    made = [*item.members, *item.concats]
    if isinstance(item, GemmRegion):
        made += [*item.picks, *(result for x in item.block_ops for result in x.results)]
    elif isinstance(item, ReductionRegion) and item.exponentials:
        made.append(item.exponentials)
    return made


def _dependences(work: Sequence[Work], graph: Graph) -> dict[Work, set[Work]]:
    """The earlier work that each item needs. Ops that may have effects, as random ones do, keep their order."""
    makers: dict[Node, int] = {}  # sets of items are the bits of integers
    for number, item in enumerate(work):
        makers |= {node: makers.get(node, 0) | 1 << number for node in _made_by(item)}
    sources: dict[Node, int] = {}
    for node in (*graph.nodes, *makers):
        sources[node] = makers.get(node, 0)
        for arg in node.args:
            sources[node] |= sources.get(arg, 0)
    needs, effects = {}, 0
    for number, item in enumerate(work):
        bits = 0
        for node in _made_by(item):
            bits |= sources[node]
            if isinstance(node, Foreign) or node in graph.effects:
                bits = effects = effects | bits
        needs[item] = {earlier for place, earlier in enumerate(work[:number]) if bits >> place & 1}
    return needs
