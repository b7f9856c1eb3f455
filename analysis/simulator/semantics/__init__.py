"""What each family of instructions does, after the PTX ISA. A handler takes the warp, the facts and the operands."""

from collections.abc import Callable

from matweld.analysis.simulator.semantics import memory, mma_sync, sync, tcgen05, tma, wgmma
from matweld.analysis.simulator.state import Wait

HANDLERS: dict[str, Callable[..., Wait | None]] = {
    **memory.HANDLERS,
    **mma_sync.HANDLERS,
    **sync.HANDLERS,
    **tcgen05.HANDLERS,
    **tma.HANDLERS,
    **wgmma.HANDLERS,
}
