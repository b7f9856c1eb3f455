from hypothesis import given, settings
from hypothesis import strategies as st

from matweld.codegen.expr import Var
from matweld.scheduler.memory.lookup import lookup, lookup_by_lane

TABLES = st.lists(st.integers(0, 5), min_size=1, max_size=6)


@settings(max_examples=30)
@given(TABLES, TABLES, st.integers(0, 8))
def test_the_arithmetic_gives_every_entry(outer, inner, step):
    table = [a * step + b for a in outer for b in inner]
    index, lane = Var("index", bound=len(table)), Var("lane")
    value = lookup(table, index)
    assert [value.evaluator({index: i}) for i in range(len(table))] == table
    rows = [(table * 4)[i * 4 :][:4] for i in range(len(table))]
    value = sum(lookup_by_lane(rows, index, lane))
    assert [[value.evaluator({index: i, lane: 8 + q}) for q in range(4)] for i in range(len(rows))] == rows
