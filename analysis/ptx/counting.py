"""Prices the accesses that a launch has made, as the instructions of its machine code."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from matweld.analysis.banks.kernel import EXEMPT
from matweld.analysis.banks.report import BankReport, Sample, Sampling, SourceAccess, SourceSkipped
from matweld.analysis.banks.rules import CORE_MATRICES, LANES, BankRule, Integers, Unanalysed, rule_of
from matweld.analysis.descriptors import unit_addresses
from matweld.analysis.ptx.dependences import written_spaces
from matweld.analysis.ptx.fragments import fragment, shape_of, wmma_fragment
from matweld.analysis.ptx.launch import Launch
from matweld.analysis.ptx.linking import Instruction
from matweld.analysis.ptx.machine_code import MachineCode, Opcodes, width_of
from matweld.analysis.ptx.operands import Variable, bits_of
from matweld.analysis.ptx.semantics.decoding import listed
from matweld.analysis.ptx.shared import source_name
from matweld.analysis.ptx.tally import Executions

_BATCH = 4096  # of executions that are priced at once


class Priced(NamedTuple):
    """Executions of one machine instruction."""

    position: int
    name: str
    rule: BankRule
    executions: Executions
    variable: Variable | None = None


def _rule_of(opcode: str) -> BankRule:
    family, bits = opcode.partition(".")[0], 8 * width_of(opcode)
    if family in ("LDSM", "STSM"):
        count = re.search(r"88(?:\.([24]))?$", opcode)
        return rule_of(f"{family[:2].lower()}matrix.x{count and (count[1] or 1)}{'.trans' * ('MT' in opcode)}")
    if family in ("ATOMS", "ATOM"):
        # Adding 1 with no result counts the lanes at each address, and so costs what a store does.
        rule = rule_of(f"atom{'.cas' * ('CAS' in opcode)}.b{bits}")
        return replace(rule, kind="plain") if "POPC" in opcode else rule
    rule = rule_of(f"{family[:2].lower()}.b{bits}")
    # The phases of a generic load widen only if all its lanes have one address.
    return replace(rule, partners=(tuple(range(1, 32)),)) if family == "LD" and rule.partners else rule


def _rows(executions: Executions, addresses: Integers) -> Executions:
    """Each execution becomes several, with the rows of `addresses` along its second axis. Negative ones are idle."""
    addresses = addresses.reshape(len(addresses), -1)
    padded = np.pad(addresses, ((0, 0), (0, -addresses.shape[1] % 32)), constant_values=-1).reshape(-1, 32)
    weights = executions.weights.repeat(len(padded) // len(addresses))
    return Executions(np.maximum(padded, 0), padded >= 0, None, weights)


def _wmma(instruction: Instruction, opcodes: Opcodes, executions: Executions) -> tuple[BankRule, Executions]:
    """ptxas moves a fragment by 8x8 blocks if it can, and otherwise by runs of each lane's own elements."""
    rule, size, role = _rule_of(next(iter(opcodes))), bits_of(instruction.types[0]) // 8, instruction.modifiers[1]
    registers, (m, n, _) = listed(instruction.operands[instruction.has("store")]), shape_of(instruction)
    lines, places = wmma_fragment(instruction, len(registers))
    count = int(lines.max() + 1) * int(places.max() + 1) // 32
    lines, places = lines[:, :count], places[:, :count]
    if role in "cd" and m < n:  # the tensor cores then compute the transpose
        places, lines = fragment(n, m, "f32", True, count)[:: 1 if instruction.has("row") else -1]
    run = rule.width // size
    if rule.kind == "matrix":
        places, lines = (each.ravel()[None] for each in np.mgrid[: places.max() + 1 : run, : lines.max() + 1])
    else:
        if run > 1 and lines[0, 0] != lines[0, 1]:  # it moves the transposed blocks, and turns them in registers
            lines, places = lines // 8 * 8 + places % 8, places // 8 * 8 + lines % 8
        lines, places = lines[:, ::run].T, places[:, ::run].T
    assert executions.sources is not None
    starts, pitches = executions.addresses[:, :1, None], executions.sources[:, :1, None]
    per_execution = lines.size // (32 if rule.kind != "matrix" else rule.lanes)
    if len(opcodes) > 1 or opcodes.total() % per_execution or (rule.kind != "matrix" and (places % run).any()):
        raise Unanalysed("its machine code is of a form that has not been measured")
    return CORE_MATRICES if rule.kind == "matrix" else rule, _rows(executions, starts + lines * pitches + places * size)


def machine_accesses(opcode: str, executions: Executions) -> Iterator[tuple[str, BankRule, Executions]]:
    """Yields the parts of a machine instruction, each with its name and its rule.

    A cp.async.cg takes a pass of its own for zeros, if a lane reads nothing or the source size is a register.
    """
    if executions.sources is None:
        yield (rule := _rule_of(opcode)).name, rule, executions.moved(executions.addresses & -rule.width)
        return
    through_l1, is_read = rule_of(f"cp.async.ca.b{8 * width_of(opcode)}"), executions.sources >= 0
    if "BYPASS" not in opcode:
        yield through_l1.name, through_l1, executions
        return
    rule, fills = rule_of("cp.async.cg.b128"), (executions.active & ~is_read).any(-1) | ("ZFILL" in opcode)
    yield rule.name, rule, executions._replace(active=executions.active & is_read)
    yield "cp.async.cg zeros", through_l1, executions._replace(active=executions.active & np.reshape(fills, (-1, 1)))


def _instructions(
    launch: Launch, machine: MachineCode, position: int, part: Any, executions: Executions
) -> Iterator[tuple[str, BankRule, Executions]]:
    instruction, opcodes = launch.program.code[position], machine.executed(position, part)
    if instruction.opcode in ("wgmma", "tcgen05"):
        assert executions.sources is not None
        units = unit_addresses(executions.sources[executions.active], *part)
        yield f"{instruction.opcode}{'.mma' * (instruction.opcode != 'wgmma')}", CORE_MATRICES, _rows(executions, units)
    elif instruction.name.startswith("st.async"):  # it conflicts as a store does, but ncu counts no wavefronts
        rule = rule_of(f"st.b{bits_of(instruction.types[0]) * len(listed(instruction.operands[1]))}")
        yield rule.name.replace("st.", "st.async."), rule, executions._replace(weights=0 * executions.weights)
    elif instruction.opcode == "wmma" and opcodes:
        yield ".".join(instruction.name.split(".")[:3]), *_wmma(instruction, opcodes, executions)
    else:
        active = executions.active
        if position in machine.by_one_lane:
            active = active & (active.argmax(-1)[:, None] == LANES)
        for opcode, count in opcodes.items():
            yield from machine_accesses(opcode, executions._replace(active=active, weights=count * executions.weights))


def _by_variable(launch: Launch, priced: Priced) -> Iterator[Priced]:
    """An execution belongs to the variable that its first lane is in."""
    addresses, active, _, _ = executions = priced.executions
    firsts, is_idle = addresses[np.arange(len(active)), active.argmax(-1)], ~active.any(-1)
    origin = launch.program.origin(launch.program.code[priced.position].address)
    for variable, span in [
        *([(origin, launch.layout.whole)] if origin else launch.layout.spans.items()),
        (None, range(1 << 32)),
    ]:
        if (which := ~is_idle & (span.start <= firsts) & (firsts < span.stop)).any():
            yield priced._replace(executions=executions.only(which), variable=variable)
            is_idle |= which


def priced_accesses(launch: Launch, machine: MachineCode) -> list[Priced]:
    """Whatever cannot be priced becomes a note of the launch."""
    assert launch.tally
    found: list[Priced] = []
    tallied = launch.tally.executions(launch.weights())
    for (position, part), executions in sorted(tallied.items(), key=lambda x: x[0][0]):
        try:
            if position in machine.unclear:
                raise Unanalysed(machine.unclear[position])
            own = [Priced(position, *each) for each in _instructions(launch, machine, position, part, executions)]
            own = [each for whole in own for each in _by_variable(launch, whole)]
            for each in own if own and own[0].rule.by_lines else ():
                costs(each)
            found += own
        except Unanalysed as error:
            launch.note(position, error.reason)
    for position, reason in machine.strays.items():
        launch.note(position, reason)
    return found


def costs(priced: Priced) -> tuple[Integers, Integers, Integers]:
    """Returns the wavefronts, the ideal and the ways of each execution."""
    firsts = range(0, len(priced.executions.weights), _BATCH)
    parts = [priced.executions.only(slice(first, first + _BATCH)).cost(priced.rule) for first in firsts]
    wavefronts, ideal, ways = np.concatenate([(cost.wavefronts, cost.ideal, cost.ways) for cost in parts], 1)
    return wavefronts, ideal, ways


def _in_source(launch: Launch, position: int) -> dict[str, Any]:
    place, program = launch.program.place(position), launch.program
    where = {"line": place.line, "file": place.file, "is_elsewhere": place.file != program.places.main}
    source = f"{place.text[:200]}{f'  // {place.remark}' if place.remark else ''}"
    return where | {"source": source, "ptx_line": program.code[position].line}


def _access(launch: Launch, group: list[Priced]) -> SourceAccess:
    total, ideal_total, candidates = 0.0, 0.0, []
    for priced in group:
        wavefronts, ideal, ways = costs(priced)
        total += wavefronts @ priced.executions.weights
        ideal_total += ideal @ priced.executions.weights
        row = int((ways << 16 | wavefronts).argmax())
        candidates.append(((int(ways[row]), int(wavefronts[row])), priced, priced.executions.only(row)))
    (most_ways, _), (position, name, rule, _, variable), one = max(candidates, key=lambda candidate: candidate[0])
    numbers: dict[str, Any] = {"ways": most_ways, "wavefronts": round(total), "ideal_wavefronts": round(ideal_total)}
    sample = Sample.of(rule, one.addresses, one.active, one.sources, one.cost(rule))
    return SourceAccess(
        name, source_name(variable), write=rule.write, worst=sample, **_in_source(launch, position) | numbers
    )


def skipped(launch: Launch, reasons: dict[int, str]) -> tuple[SourceSkipped, ...]:
    """Instructions of one line that have one reason make one entry."""
    entries: dict[Any, SourceSkipped] = {}
    for position, reason in sorted(reasons.items()):
        instruction = launch.program.code[position]
        variable, write = launch.program.origin(instruction.address), bool(written_spaces(instruction))
        name, buffer = instruction.brief, source_name(variable) if variable else None
        entry = SourceSkipped(name, buffer, write=write, reason=reason, **_in_source(launch, position))
        entries.setdefault((entry.file, entry.line, name, reason), entry)
    return tuple(entries.values())


def sampling(launch: Launch) -> Sampling | None:
    size, ctas = math.prod(launch.shape.cluster), math.prod(launch.shape.grid)
    return Sampling(launch.clusters_run * size, ctas) if launch.clusters_run * size < ctas else None


def report_of(launch: Launch, accesses: list[Priced]) -> BankReport:
    """Machine instructions of one kind make one row if they have one source line and one variable."""
    groups: dict[Any, list[Priced]] = defaultdict(list)
    for priced in accesses:
        groups[launch.program.place(priced.position)[:2], priced.name, priced.variable].append(priced)
    rows = [_access(launch, group) for group in groups.values()]
    code = list(enumerate(launch.program.code))
    exempt = {position: EXEMPT["tma"] for position, each in code if each.has("bulk") and "shared" in each.spaces}
    exempt |= {position: EXEMPT["mbarrier"] for position, each in code if each.opcode == "mbarrier"}
    rows = [row for row in rows if row.wavefronts or row.instruction.startswith("st.async")]
    return BankReport(tuple(rows), skipped(launch, exempt), skipped(launch, launch.notes), (), sampling(launch))
