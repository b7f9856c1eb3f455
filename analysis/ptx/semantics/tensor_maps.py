"""TMA's copies of boxes, and the instructions that make a tensor map on the device."""

import functools
import math
from typing import Any

import numpy as np

from matweld.analysis.descriptors import swizzle
from matweld.analysis.ptx.arguments import MAP, MAP_TYPES, SWIZZLES
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.operands import Unsupported, bits_of
from matweld.analysis.ptx.semantics import accesses, copies, floats
from matweld.analysis.ptx.semantics.copies import BYTE, WORD
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, means
from matweld.analysis.ptx.semantics.mbarriers import shared_offsets
from matweld.analysis.ptx.taints import Abandoned
from matweld.analysis.ptx.values import Threads
from matweld.analysis.simulator.faults import Fault


class _Box:
    """What a tensor map says. Axes are in its order, so the contiguous one comes first."""

    def __init__(self, encoded: bytes, rank: int) -> None:
        fields = np.frombuffer(encoded, MAP)[0]
        self.sizes, self.box = fields["global_dim"][:rank].tolist(), fields["box_dim"][:rank].tolist()
        if fields["rank"] + 1 != rank or not all(0 < size <= 256 for size in self.box):
            raise Fault("descriptor", f"takes a tensor map of {rank} axes, and its operand is not one")
        is_plain = fields["elemtype"] < len(MAP_TYPES) and fields["swizzle_mode"] < len(SWIZZLES)
        if (
            not is_plain
            or fields["interleave_layout"]
            or fields["fill_mode"]
            or (fields["element_stride"][:rank] > 1).any()
        ):
            raise Unsupported(
                "its tensor map is interleaved, strided, packed or filled with NaN, which is not modelled"
            )
        self.kind, self.swizzle = MAP_TYPES[fields["elemtype"]], SWIZZLES[fields["swizzle_mode"]]
        self.itemsize, self.address = bits_of(self.kind) // 8, fields["global_address"]
        self.pitches = [self.itemsize, *fields["global_stride"][: rank - 1]]
        line, lines = self.box[0] * self.itemsize, math.prod(self.box[1:])
        if line % 16 or line > (self.swizzle or line) or line * lines > 1 << 18:
            raise Fault("descriptor", f"has a box of {lines} lines of {line} bytes, which the driver would refuse")
        self.words = (np.arange(lines)[:, None] * (self.swizzle or line) + np.arange(0, line, 4)).reshape(1, -1)

    def elements(self, corner: list[int]) -> tuple[Any, Any]:
        """Returns a row with the address of each element of the box, and which of them are inside the tensor."""
        addresses, inside = self.address, np.True_
        for axis, (first, length, size, pitch) in enumerate(
            zip(corner, self.box, self.sizes, self.pitches, strict=True)
        ):
            indices = np.arange(first, first + length).reshape(-1, *[1] * axis)
            addresses, inside = addresses + indices * pitch, inside & (indices >= 0) & (indices < size)
        return addresses.reshape(1, -1), inside.reshape(1, -1)


_box_of = functools.lru_cache(maxsize=256)(_Box)


def _box_at(cluster: Cluster, address: int, rank: int) -> _Box:
    memory, encoded, taint = cluster.launch.memory, cluster.launch.memory.tensor_maps.get(address), 0
    if encoded is None:
        encoded, taint = memory.read(address + np.arange(MAP.itemsize), BYTE, cluster.unknown)
    try:
        if np.any(taint):
            raise Unsupported("its tensor map was not given; pass a TensorMap")
        memory.tensor_maps[address] = encoded
        return _box_of(encoded.tobytes(), rank)
    except Unsupported as error:
        cluster.launch.note(cluster.position, str(error))
        raise Abandoned from None


@means(
    "cp.async.bulk.tensor",
    "cp.reduce.async.bulk",
    modifiers=rf"{copies.BULK} {accesses.REDUCTIONS} tensor [1-5]d tile noftz",
)
def _copy_box(x: Decoding) -> Run:
    if not x.has("tensor"):
        return copies.bulk_copy(x)
    is_load = x.instruction.spaces[0] == "shared"
    smem, source = x.operands[:2] if is_load else x.operands[1::-1]
    start_of, map_of = x.address(smem, is_shared=True), x.address(source, is_shared=False)
    corner_of = [x.number(coordinate, "s32") for coordinate in source.coordinates]
    deliver, variable, x.work = copies.delivery(x, 2) if is_load else None, x.program.origin(smem), 60

    def run(cluster: Cluster, threads: Threads) -> None:
        for issuer in copies.alone(threads):
            cluster.thread = issuer.first
            box = _box_at(cluster, int(cluster.taints.uniform(issuer, *map_of(cluster))[0]), len(corner_of))
            start = cluster.shared.locate(
                cluster.taints.uniform(issuer, *start_of(cluster)), int(box.words[0, -1]) + 4, 128, variable
            )
            offsets, values, taint = start + box.words, np.zeros(box.words.shape, WORD), 0
            if not cluster.launch.needs_result[x.position]:
                if deliver:
                    deliver(cluster, issuer, offsets, values, taint)
                continue
            corner = [int(each(cluster, issuer)[0]) for each in corner_of]
            if corner[0] * box.itemsize % 16:
                raise Fault(
                    "alignment", f"is misaligned: a box starts on a multiple of 16 bytes, not at element {corner[0]}"
                )
            offsets, (addresses, inside) = swizzle(offsets, box.swizzle or 16), box.elements(corner)
            if deliver is None:
                copies.send(x, cluster, issuer, offsets, addresses, inside, box.kind.replace("tf32", "f32"))
                continue
            values, taint = copies.as_words(*copies.fetched(cluster, addresses, inside, np.dtype(f"u{box.itemsize}")))
            if box.kind == "tf32":
                values = floats.encoded("tf32", values.view(np.float32))
            deliver(cluster, issuer, offsets, values, taint)

    return run


@means("tensormap.replace.tile", modifiers=rf"shared::cta {' '.join(MAP.names or ())}")
def _replace_field(x: Decoding) -> Run:
    name = x.one_of(*MAP.names or ())
    offsets_of = shared_offsets(x, x.operands[0], MAP.itemsize, 8)
    numbers = [x.number(each, x.types[-1].replace("b", "u")) for each in x.operands[1:]]
    if x.instruction.spaces != ["shared"] or len(numbers) != 1 + len(MAP[name].shape):
        raise Unsupported("only a tensor map in shared memory can be changed")

    def run(cluster: Cluster, threads: Threads) -> None:
        for issuer in copies.alone(threads):
            start = int(offsets_of(cluster, issuer)[0])
            cluster.count(issuer, np.array([start]))
            *axis, value = (each(cluster, issuer)[0] for each in numbers)
            field = cluster.shared.bytes[start : start + MAP.itemsize].view(MAP)[name]
            field[0, *(min(each, field.shape[1] - 1) for each in axis)] = value.astype(field.dtype)

    return run


@means(
    "tensormap.cp_fenceproxy",
    modifiers=r"global shared::cta tensormap::generic release cta cluster gpu sys sync aligned",
)
def _publish(x: Decoding) -> Run:
    to_of, offsets_of = x.address(x.operands[0], is_shared=False), shared_offsets(x, x.operands[1], MAP.itemsize, 8)

    def run(cluster: Cluster, threads: Threads) -> None:
        addresses, offsets = cluster.taints.uniform(threads, *to_of(cluster)), offsets_of(cluster, threads)
        for address, start in set(zip(addresses.tolist(), offsets.tolist(), strict=True)):
            cluster.launch.memory.tensor_maps[address] = cluster.shared.bytes[start : start + MAP.itemsize].copy()
        cluster.count(threads, offsets + 4 * (threads.index % 32))

    return x.collective(run)
