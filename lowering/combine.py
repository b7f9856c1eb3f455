"""Lowers a combine to one kernel."""

from matweld.fusion.errors import InputError
from matweld.fusion.partition.regions import CombineRegion
from matweld.fusion.space import Index, size_of
from matweld.lowering.elementwise import ROW, allocate, copied, readable, row_access
from matweld.lowering.geometry import Placements, Strided, runs
from matweld.lowering.options import Options
from matweld.runtime.kernel import ElementwiseKernel
from matweld.runtime.steps import KernelStep, Step
from matweld.scheduler.arguments import Argument, ArgumentRole
from matweld.scheduler.elementwise.combine import CombineSignature, slots_in_flight
from matweld.scheduler.elementwise.kernels import RUN
from matweld.scheduler.problem import MAX_SIZE


def combine_steps(region: CombineRegion, placements: Placements, options: Options) -> list[Step]:
    steps: list[Step] = []
    space, outputs = region.space, allocate(region, placements)
    kept, slots = space.factors_of("m"), space.factors_of("k")
    if max(size_of(kept), *space.sizes) > MAX_SIZE:
        raise InputError(f"a sum of gathered rows takes at most {MAX_SIZE:,} rows and gives as many elements at most")

    def fitted(tensor: Strided, rows: Index) -> Strided:
        if tensor.fits([rows, slots]):
            return tensor
        order = [own for own in (rows, slots) if tensor.varies(own)] + [(x,) for x in kept if x in tensor.strides]
        return copied(tensor, order, "its rows or its slots are not evenly spaced", steps)

    rows = {axis: space.factors(space.whole(axis)) for axis in region.indices}
    terms = readable(region.term, space, placements, steps)
    axes = [next((x.axis for x in use.sub_axes if x.axis in rows), None) for use in region.term.reads]
    used = list(dict.fromkeys(axis for axis in axes if axis is not None))
    parts: dict[tuple[str, ArgumentRole], list[tuple[Strided, Index]]] = {
        ("term", "term"): [(x, () if axis is None else rows[axis]) for x, axis in zip(terms, axes, strict=True)],
        ("index", "index"): [(Strided.of(region.indices[axis], space, placements), ()) for axis in used],
        ("in", "input"): [(x, ()) for x in readable(region.epilogue, space, placements, steps)],
        ("out", "output"): [(Strided.of(use, space, placements), ()) for use in region.outputs],
    }
    every = [
        (f"{name}{i}", role, fitted(tensor, own), own)
        for (name, role), tensors in parts.items()
        for i, (tensor, own) in enumerate(tensors)
    ]
    *outer, columns = runs(kept, [tensor for _, _, tensor, _ in every]) or [()]
    layouts = [tensor.matrix([own, columns, *outer, slots]) for _, _, tensor, own in every]
    arguments = tuple(
        Argument(name, role, ROW, row_access(layout, role != "output"))
        for (name, role, _, _), layout in zip(every, layouts, strict=True)
    )
    indices = tuple(None if axis is None else len(terms) + used.index(axis) for axis in axes)
    in_flight = slots_in_flight(size_of(slots), arguments[: len(terms)])
    maths = region.term.maths, region.epilogue.maths
    signature = CombineSignature(*maths, arguments, indices, in_flight, options.batch_invariant)
    kernel = ElementwiseKernel(signature, options.elementwise_target, layouts)
    note = f"It is a combine: a thread gathers {RUN} columns of {size_of(slots)} rows, and adds them in their order."
    bases, scalars = [tensor.base for _, _, tensor, _ in every], [*region.epilogue.scalars, *region.term.scalars]
    return [*steps, KernelStep(kernel, bases, outputs, scalars, region.fused, [note])]
