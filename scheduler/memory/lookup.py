"""A table of integers as arithmetic on its index, so that a map of columns needs no memory and keeps a loop rolled."""

from collections.abc import Sequence

from matweld.codegen.expr import Expr, constant, lift
from matweld.codegen.primitives import choose


def lookup(table: Sequence[int], index: Expr) -> Expr:
    """`table[index]`. A table with no closed form is cut into parts that have one."""
    if (known := constant(index)) is not None:
        return lift(table[known])
    for count in range(len(table), 0, -1):
        if (first := _closed_form(table[:count], index)) is not None:
            break
    assert first is not None
    return first if count == len(table) else choose(index < count, first, lookup(table[count:], index - count))


def lookup_by_lane(table: Sequence[Sequence[int]], index: Expr, lane: Expr) -> tuple[Expr, Expr]:
    """Two terms that add up to `table[index][lane % 4]`. Where it can, one has only the lane and one only the index."""
    flat = [value for row in table for value in row]
    if parts := _separated(flat, 4):
        return lookup(parts[1], lane % 4), lookup(parts[0], index)
    return lookup(flat, index * 4 + lane % 4), lift(0)


def _closed_form(table: Sequence[int], index: Expr) -> Expr | None:
    count, low, first = len(table), min(table), table[0]
    step = table[1] - first if count > 1 else 0
    if all(value == first + step * i for i, value in enumerate(table)):
        return index * step + first if step >= 0 else first - index * -step
    if all(value == low + (i ^ first - low) for i, value in enumerate(table)):
        return (index ^ first - low) + low
    if all(value == low + (i + first - low) % count for i, value in enumerate(table)):
        return (index + (first - low)) % count + low
    splits = {x: parts for x in range(2, count // 2 + 1) if count % x == 0 and (parts := _separated(table, x))}
    repeats = [x for x, (outer, _) in splits.items() if len(set(outer)) == 1]
    stretches = [x for x, (_, inner) in splits.items() if not any(inner)]
    for period in [*repeats, *stretches[::-1], *splits][:1]:
        outer, inner = _closed_form(splits[period][0], index // period), _closed_form(splits[period][1], index % period)
        if outer is not None and inner is not None:
            return outer + inner
    return None


def _separated(table: Sequence[int], period: int) -> tuple[list[int], list[int]] | None:
    """Two tables such that `table[i] == outer[i // period] + inner[i % period]`, if there are such."""
    if any(value - table[i - i % period] != table[i % period] - table[0] for i, value in enumerate(table)):
        return None
    inner = [value - min(table[:period]) for value in table[:period]]
    return [value - inner[0] for value in table[::period]], inner
