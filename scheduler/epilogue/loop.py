"""The epilogue's loop: for each slab, the visitors load the inputs, the formula runs, and the visitors store."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from matweld.codegen.expr import Expr, Registers
from matweld.fusion.formula import Accumulator, Read
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.epilogue.spans import Passes, Span
from matweld.scheduler.epilogue.staging import Staging
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.formula import compute
from matweld.scheduler.memory.fragments import Fragment, Slab, slab_at, slabs
from matweld.scheduler.work import WorkTile

T = TypeVar("T")
AccumulatorReader = Callable[[Slab, int, int], Fragment]  # reads what lies so many strips and columns from a slab


class Epilogue(KernelPart):
    """For each tile, a consumer warp calls `before_main_loop` and then `run`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.staging = Staging(context)
        self.loads = [visitor.bind(context, self.staging) for visitor in self.plan.signature.loads]
        self.stores = [visitor.bind(context, self.staging) for visitor in self.plan.signature.stores]
        self.visitors = self.loads + self.stores

    def before_main_loop(self, part: WorkTile) -> None:
        for visitor in self.visitors:
            visitor.before_main_loop(part)

    def run(self, part: WorkTile, accumulators: AccumulatorReader) -> None:
        self.code.comment(f"Epilogue, 16 rows by {self.plan.slab_columns} columns at a time.")
        self.staging.before_slabs()
        for visitor in self.visitors:
            visitor.before_slabs()
        if self.plan.signature.epilogue.head:
            self._run_over_heads(part, accumulators)
        else:
            with slabs(self.code, self.plan, part) as slab:
                self.staging.begin_slab(slab)
                results = self._compute(slab, accumulators, [visitor.load(slab) for visitor in self.loads])
                self._store(slab, self.stores, results)
        for visitor in self.visitors:
            visitor.after_slabs(part)

    def _store(self, slab: Slab, visitors: Sequence[Visitor], results: Sequence[Registers]) -> None:
        pairs = list(zip(visitors, _shares(visitors, results), strict=True))
        outputs = [pair for visitor, values in pairs for pair in visitor.stage(slab, values).items()]
        self.staging.store(slab, dict(outputs))
        for visitor, values in pairs:
            visitor.visit(slab, values[0])

    def _run_over_heads(self, part: WorkTile, accumulators: AccumulatorReader) -> None:
        code, plan, maths = self.code, self.plan, self.plan.signature.epilogue
        stores = [visitor for visitor in self.stores if visitor.takes]
        taken, across = _shares(stores, maths.results), plan.span_columns // plan.slab_columns
        late = {i for i, visitor in enumerate(stores) if plan.in_place.keys() & visitor.arguments}
        while too_early := self._too_early(stores, passes := Passes(maths, taken, late)):
            late |= too_early

        def visit(span: Span, number: int, slab: Slab, within: Expr) -> None:
            own, size = [i for i, due in enumerate(passes.of_visitor) if due == number], plan.slab_columns // 2
            self.staging.begin_slab(slab)
            for read in (term for term in passes.taken(number) if isinstance(term, Read)):
                self.loads[read.index].before_load(slab)
            fragments = {term: self._taken(term, slab, accumulators) for term in passes.taken(number)}
            results = self._arrays([stores[i] for i in own])
            with code.unrolled("i", size) as i:
                values = span.compute(number, i, within * size, fragments)
                for array, position in zip(results, (x for j in own for x in taken[j]), strict=True):
                    code.assign(array[i], values[position])
            if own or number == passes.count - 1:
                self._store(slab, [stores[i] for i in own], results)

        with code.unrolled("macro_row", plan.strips) as strip:
            for visitor in self.loads:
                visitor.before_strip(strip)
            with code.unrolled("span", plan.warp_columns // plan.span_columns) as outer:
                span = Span(self.context, passes)
                for number in range(passes.count):
                    span.begin(number)
                    with code.unrolled("slab", across) as within:
                        visit(span, number, slab_at(plan, part, strip, outer * across + within), within)
                    span.end(number)

    def _too_early(self, stores: Sequence[Visitor], passes: Passes) -> set[int]:
        """The stores that would come before a later pass's load of what they may overwrite, under a write in place."""
        found = set()
        for i, (visitor, due) in enumerate(zip(stores, passes.of_visitor, strict=True)):
            terms = (term for number in range(due + 1, passes.count) for term in passes.taken(number))
            loads = [self.loads[term.index] for term in terms if isinstance(term, Read)]
            if any(load.may_reload(x.access) for x in visitor.arguments if x.role == "output" for load in loads):
                found.add(i)
        return found

    def _taken(self, term: Accumulator | Read, slab: Slab, accumulators: AccumulatorReader) -> Fragment:
        if isinstance(term, Read):
            return self.loads[term.index].load(slab)
        return self._product(slab, accumulators, term.index)

    def _arrays(self, visitors: Sequence[Visitor]) -> list[Registers]:
        size = self.plan.slab_columns // 2
        return [self.code.registers(f"{name}_values", "float", size) for x in visitors for name in x.takes]

    def _product(self, slab: Slab, accumulators: AccumulatorReader, index: int) -> Fragment:
        """A dual GEMM's second product lies below the first, or to its right."""
        down, right = divmod(index, self.plan.signature.b_parts)
        return accumulators(slab, down * self.plan.strips, right * self.plan.warp_columns)

    def _compute(self, slab: Slab, accumulators: AccumulatorReader, reads: list[Fragment]) -> list[Registers]:
        code, signature, size = self.code, self.plan.signature, self.plan.slab_columns // 2
        results = self._arrays(self.stores)
        products = [self._product(slab, accumulators, index) for index in range(signature.weight_count)]
        with code.unrolled("i", size) as i:
            elements = [[fragment(i) for fragment in fragments] for fragments in (products, reads)]
            values = compute(code, signature.epilogue, elements[0], elements[1], self.context.scalars)
            for array, value in zip(results, values, strict=True):
                code.assign(array[i], value)
        return results


def _shares(visitors: Sequence[Visitor], results: Sequence[T]) -> list[list[T]]:
    """Deals the results out to the visitors that take them."""
    remaining = iter(results)
    return [[next(remaining) for _ in visitor.takes] for visitor in visitors]
