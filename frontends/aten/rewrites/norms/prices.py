"""Whether folding a LayerNorm is worth its pass over the weights, its longer epilogues and its small kernels."""

from typing import NamedTuple

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import shape, value
from matweld.frontends.aten.rewrites.matmuls import operands
from matweld.frontends.aten.rewrites.norms.finding import Norm


class Prices(NamedTuple):
    """Each is in the bytes of traffic that take as long."""

    kernels: int  # for the launches of the small ones
    row: int  # for taking and finishing each row's sums
    result: int  # for each element of the products that read the norm
    trained_result: int  # the same, with the epilogues of its gradients

    def allow(self, norm: Norm, is_training: bool) -> bool:
        """The norm's pass, and that over the weights, each read a tensor and write another of that size."""
        elements = example(value(norm.x).numel())
        weights = sum(example(value(operands(product)[1]).numel()) for product in norm.products)
        results = sum(example(value(product).numel()) for product in norm.products)
        cost = self.kernels + self.row * elements // max(example(shape(norm.x)[-1]), 1)
        cost += results * (self.trained_result if is_training else self.result)
        return 2 * value(norm.x).dtype.itemsize * (elements - weights) >= cost


WHERE_IT_PAYS = Prices(32 << 20, 3400, 1, 12)  # from profiles of benchmarks/norms.py's blocks on an H200
UNLESS_WEIGHTS_ARE_LARGER = Prices(-(1 << 20), 0, 0, 0)
