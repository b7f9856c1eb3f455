"""The ops that take elements by an index. A gather of rows can fuse, and PyTorch runs the others."""

import torch

from matweld.frontends.nvfuser.ops.arguments import checked_axis
from matweld.frontends.nvfuser.ops.eager import Eager
from matweld.frontends.nvfuser.ops.sizes import SizeOf, known, sized
from matweld.frontends.nvfuser.ops.values import OpGroup, Value
from matweld.fusion import ir
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import DefinitionError
from matweld.fusion.grouped import INDEX_TYPES, Gather


class Indexing(OpGroup):
    def index_select(self, arg: Value, index: Value, dim: int) -> Value:
        """`index` is a vector, which may have been broadcast to the rank of `arg`."""
        args = node, vector = self._tensor(arg), self._index("index_select", index)
        axis = checked_axis("index_select's dim", dim, len(node.shape))
        if axis == 0 and len(vector.shape) == len(node.shape) > 1 and set(vector.shape[1:]) == {1}:
            others = tuple(range(1, len(vector.shape)))
            vector = self._recorder.add(ir.Squeeze(vector.dtype, (vector,), vector.shape[:1], others))
        if axis == 0 and len(vector.shape) == 1:
            return self._define(Gather(node.dtype, (node, vector), wraps=False), "index_select", *args, dim=axis)

        def shape_of(shape: ir.Shape, places: ir.Shape) -> ir.Shape:
            if len(places) != 1 and (len(places) != len(shape) or set(places[:axis] + places[axis + 1 :]) != {1}):
                raise ir.ShapeMismatch(f"the index must be a vector, not of shape {list(places)}")
            return (*shape[:axis], places[axis if len(places) > 1 else 0], *shape[axis + 1 :])

        def function(_: torch.dtype, x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
            return x.index_select(axis, places.flatten())

        chosen = Eager(node.dtype, args, "index_select", function, shape_of, f"axis={axis}")
        return self._define(chosen, "index_select", *args, dim=axis)

    def take_along_axis(self, arg: Value, index: Value, dim: int) -> Value:
        args = node, _ = self._tensor(arg), self._index("take_along_axis", index)
        axis = checked_axis("take_along_axis's dim", dim, len(node.shape))

        def shape_of(shape: ir.Shape, places: ir.Shape) -> ir.Shape:
            if len(places) != len(shape):
                raise ir.ShapeMismatch(f"the index must have rank {len(shape)}, not shape {list(places)}")
            return ir.broadcast_shapes((*shape[:axis], 1, *shape[axis + 1 :]), places)

        def function(_: torch.dtype, x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
            return x.take_along_dim(places.long(), axis)

        chosen = Eager(node.dtype, args, "take_along_axis", function, shape_of, f"axis={axis}")
        return self._define(chosen, "take_along_axis", *args, dim=axis)

    def embedding_fwd(
        self,
        input: Value,
        weight: Value,
        padding_idx: Value | None = None,
        max_norm: None = None,
        norm_type: Value | None = None,
        scale_grad_by_freq: Value | None = None,
        sparse: Value | None = None,
    ) -> Value:
        """Gathers rows of `weight`. The other arguments affect only a gradient or `max_norm`, which must be None."""
        args = index, table = self._index("embedding_fwd", input), self._tensor(weight)
        if len(table.shape) != 2 or max_norm is not None:
            raise DefinitionError(
                f"embedding_fwd takes a weight of rank 2 and no max_norm, not rank {len(table.shape)} and {max_norm}"
            )
        add = self._recorder.add
        if len(index.shape) == 1:
            return self._define(Gather(table.dtype, (table, index), wraps=False), "embedding_fwd", *args)
        rows = add(Gather(table.dtype, (table, add(ir.Reshape(index.dtype, (index,), (ir.DYNAMIC,)))), wraps=False))
        axes = [*((index, axis) for axis in range(len(index.shape))), (table, 1)]
        sizes = [add(SizeOf(DataType.Int, (x,), i)) if x.shape[i] == ir.DYNAMIC else x.shape[i] for x, i in axes]
        shaped = sized("reshape", lambda sizes, x: ir.Reshape(x.dtype, (x,), tuple(sizes)), sizes, [rows], known(sizes))
        return self._define(shaped, "embedding_fwd", *args)

    def _index(self, name: str, index: Value) -> ir.Node:
        node = self._tensor(index)
        if node.dtype not in INDEX_TYPES:
            raise DefinitionError(f"{name}'s index must be Int or Int32, not {node.dtype.name}; cast it first")
        return node
