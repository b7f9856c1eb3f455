"""Finds what ptxas has made of each access of shared memory, from the PTX lines of its machine code.

ptxas merges neighbouring accesses into a wider one, which it ascribes to one of them. It drops loads whose values it
has already. And it unrolls loops, typically into a block of four iterations, one of two and one of one.
"""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from matweld.analysis.ptx.dependences import read_spaces, written_spaces
from matweld.analysis.ptx.linking import Instruction
from matweld.analysis.ptx.operands import bits_of
from matweld.analysis.ptx.program import Program
from matweld.codegen.toolchain import sass

_SHARED = re.compile(r"(LDS|STS|LDSM|STSM|ATOMS|LDGSTS)\b")
_GENERIC = re.compile(r"(LD|ST|ATOM)\b")
_MEMORY = re.compile(r"(LD|LDS|LDSM|ST|STS|STG|STL|ATOM|ATOMS|ATOMG|RED|REDG|BAR)\b")
_ONE_FOR_ONE = re.compile(r"(FADD|FMUL|FFMA|DADD|DMUL|DFMA|LDG|STG)\b")
_AGGREGATES = re.compile(r"VOTE|REDUX|SHFL")
_ENDS_BLOCK = re.compile(r"BRA|BRX|EXIT|RET|CALL")
_PLAIN = ("ld", "st")
_UNCOUNTED = ("wgmma", "tcgen05", "mbarrier", "cvta", "mapa", "isspacep", "fence", "getctarank")
Opcodes = Counter[str]


def width_of(opcode: str) -> int:
    """The bytes of a lane."""
    found = re.search(r"\.[US]?(8|16|64|128)\b", opcode)
    return 16 if opcode.startswith(("LDSM", "STSM")) else int(found[1]) // 8 if found else 4


def _address_of(instruction: sass.Instruction) -> tuple[str, int]:
    """Returns its registers and its offset."""
    found = re.search(r"\[([^]]*?)\+?(-?0x[0-9a-f]+)?\]", instruction.text)
    return (found[1], int(found[2] or "0", 16)) if found else ("", 0)


def _own_width(instruction: Instruction) -> int:
    count = next((int(modifier[1]) for modifier in instruction.modifiers if re.fullmatch("v[248]", modifier)), 1)
    return count * bits_of(instruction.types[0]) // 8 if instruction.types else 0


def is_counted(instruction: Instruction) -> bool:
    """Says whether an instruction may access shared memory through the load and store unit."""
    if (
        instruction.opcode in _UNCOUNTED
        or instruction.has("bulk", "mbarrier")
        or instruction.name.startswith("st.async")
    ):
        return False
    return "shared" in read_spaces(instruction) + written_spaces(instruction) + instruction.spaces


@dataclass
class MachineCode:
    opcodes: dict[int, Opcodes] = field(default_factory=dict)  # of one execution, by the position of the instruction
    # For a loop whose iterations ptxas has treated differently: the iterations of each block and the opcodes there.
    blocks: dict[int, dict[int, Opcodes]] = field(default_factory=dict)
    unrolled: dict[int, tuple[int, int]] = field(default_factory=dict)  # its latch and its longest block
    by_one_lane: set[int] = field(default_factory=set)  # atomics that a warp sums up first
    sunk: dict[int, int] = field(default_factory=dict)  # loads that run only where a store does, with that store
    unclear: dict[int, str] = field(default_factory=dict)  # with the reason
    strays: dict[int, str] = field(default_factory=dict)  # machine code for an instruction that accesses nothing

    def executed(self, position: int, iteration: int | None) -> Opcodes:
        """In an unrolled loop, this is what one more iteration adds. A count may then be negative."""
        if position not in self.blocks or iteration is None:
            return self.opcodes.get(position, Opcodes())
        added = Opcodes()
        for sign, left in (1, iteration + 1), (-1, iteration):
            for length, opcodes in sorted(self.blocks[position].items(), reverse=True):
                times, left = divmod(left, length)
                added.update({opcode: sign * times * count for opcode, count in opcodes.items()})
        return added


class _Matcher:
    def __init__(self, program: Program, machine: list[sass.Instruction]) -> None:
        self.code, self.flow, self.found = program.code, program.flow, MachineCode()
        self.at_line: dict[int, list[int]] = defaultdict(list)
        self.users: dict[object, list[int]] = defaultdict(list)
        for position, instruction in enumerate(self.code):
            self.at_line[instruction.line].append(position)
            for source in instruction.sources:
                self.users[source].append(position)
        starts = sorted({x.line for x in program.linked.instructions} | {x.line for x in program.function.body})
        self.copies: dict[int, list[tuple[int, sass.Instruction]]] = defaultdict(list)  # by line, with their blocks
        self.loops: list[tuple[int, range]] = []  # the line of each backward branch, and the offsets that it spans
        self.condition: dict[int, tuple[int, str, int]] = {}  # by offset: the block, the guard and where that was set
        block, labels, set_at = 0, dict[str, int](), dict[str, int]()
        for each in machine:
            block, line = block + bool(each.labels), starts[max(0, bisect.bisect(starts, each.ptx_line) - 1)]
            labels |= dict.fromkeys(each.labels, each.offset)
            guard, _, operands = each.text.partition(each.opcode)
            self.condition[each.offset] = block, guard.strip(), set_at.get(guard.strip("@! "), 0)
            set_at |= dict.fromkeys(re.findall(r"\bU?P\d", ",".join(operands.split(",")[:2])), each.offset)
            if not each.text.startswith("@!PT "):
                self.copies[line].append((block, each))
            if (target := re.search(r"BRA.*`\((\S+)\)", each.text)) and target[1] in labels:
                self.loops.append((line, range(labels[target[1]], each.offset + 1)))
            block += bool(_ENDS_BLOCK.match(each.opcode))

    def _accesses(self, position: int) -> list[tuple[int, sass.Instruction]]:
        instruction = self.code[position]
        may_be_generic = not instruction.spaces or "::cluster" in instruction.name
        return [
            (block, each)
            for block, each in self.copies[instruction.line]
            if _SHARED.match(each.opcode) or (may_be_generic and _GENERIC.match(each.opcode))
        ]

    def match(self) -> MachineCode:
        for block in self.flow.blocks.values():
            if positions := [position for position in block if is_counted(self.code[position])]:
                self._return_to_neighbours([x for x in positions if self.code[x].opcode in _PLAIN])
                self._match_block(block, positions)
        for line, copies in self.copies.items():
            own = [self.code[position] for position in self.at_line[line]]
            stray = next((each for _, each in copies if _SHARED.match(each.opcode)), None)
            if stray and own and not any(is_counted(x) or x.opcode == "tcgen05" or "mbarrier" in x.name for x in own):
                self.found.strays[self.at_line[line][0]] = f"ptxas has put {stray.opcode} there"
        return self.found

    def _return_to_neighbours(self, positions: list[int]) -> None:
        """ptxas may merge two accesses and part them again. Both then have the line of one, and the other has none."""
        bare = [position for position in positions if not self._accesses(position)]
        for position in positions if bare else ():
            own, copies = self.code[position], self.copies[self.code[position].line]
            # A merged load goes by its first part, and a merged store by its last.
            own_first = sorted(self._accesses(position), key=lambda x: _address_of(x[1]), reverse=own.opcode == "st")
            for kept, moved in itertools.permutations(own_first[:32], 2):
                (base, start), (other_base, other) = _address_of(kept[1]), _address_of(moved[1])
                are_apart = base == other_base and abs(other - start) >= width_of(moved[1].opcode)
                if own.address and are_apart and kept in copies and moved in copies:
                    wanted = own.opcode, own.address._replace(offset=own.address.offset + other - start)
                    if fitting := [x for x in bare if (self.code[x].opcode, self.code[x].address) == wanted]:
                        nearest = min(fitting, key=lambda x: abs(x - position))
                        copies.remove(moved)
                        self.copies[self.code[nearest].line].append(moved)

    def _match_block(self, block: range, positions: list[int]) -> None:
        loop = self.flow.loop_at(block.start)
        kinds = {position: Opcodes(each.opcode for _, each in self._accesses(position)) for position in positions}
        plain = [x for x in positions if self.code[x].opcode in _PLAIN and kinds[x] and not self._shares_line(x)]
        whole = {x: kinds[x] for x in plain if min(map(width_of, kinds[x])) >= _own_width(self.code[x])}
        counts = {opcodes.total() for opcodes in whole.values()}
        is_widened = any(max(map(width_of, opcodes)) > _own_width(self.code[x]) for x, opcodes in whole.items())
        if is_widened and loop:
            counts.add(max(counts | {lengths.total() for lengths in self._lengths(block)}))
        is_mixed = any(len(set(map(width_of, opcodes))) > 1 for opcodes in whole.values())
        for position in positions:
            self._match_instruction(position, kinds[position], block, max(counts, default=0))
        if is_mixed or (loop and len(counts) > 1):
            self._match_unrolled(block, loop, list(whole))

    def _shares_line(self, position: int) -> int:
        """Counts the other accesses on its line, apart from its own copies in other calls."""
        block, neighbours = self.flow.block_at(position), self.at_line[self.code[position].line]
        return sum(is_counted(self.code[other]) and other in block for other in neighbours) - 1

    def _match_instruction(self, position: int, opcodes: Opcodes, block: range, copies: int) -> None:
        instruction, found, loop = self.code[position], self.found, self.flow.loop_at(position)
        own, others = _own_width(instruction), self._shares_line(position)
        found.opcodes[position] = Opcodes(dict.fromkeys(list(opcodes)[:1], 1))
        if instruction.opcode in ("tensormap", "wmma"):
            found.opcodes[position] = opcodes
        elif others and (
            len(opcodes) != 1
            or opcodes.total() % (others + 1)
            or (instruction.opcode in _PLAIN and width_of(*opcodes) != own)
        ):
            found.unclear[position] = "its line of PTX has several accesses, which the machine code does not tell apart"
        elif instruction.opcode in ("atom", "red"):
            if any("CAST" in opcode for opcode in opcodes):
                found.unclear[position] = "it becomes a loop of compare-and-swap, whose repeats depend on timing"
            elif any(_AGGREGATES.match(each.opcode) for _, each in self.copies[instruction.line]):
                found.by_one_lane.add(position)
        elif instruction.opcode in _PLAIN and opcodes and min(map(width_of, opcodes)) < own:
            copies = copies or self._copies_of_parts(position)
            found.opcodes[position] = Opcodes({opcode: count // copies for opcode, count in opcodes.items()})
            if any(count % copies for count in opcodes.values()):
                found.unclear[position] = "ptxas has split it up, and in several ways"
        elif (
            not loop
            and len(self.at_line[instruction.line]) == 1
            and opcodes.total() > len(dict(self._accesses(position)))
        ):
            found.unclear[position] = "ptxas has made several accesses of it"
        elif (
            instruction.opcode == "st" and not opcodes and instruction.spaces and not self._is_absorbed(position, block)
        ):
            found.unclear[position] = "ptxas has removed it, or has joined it with a store on another path"
        if instruction.opcode in ("ld", "ldmatrix") and opcodes:
            self._match_condition(position, block)
        if opcodes and loop and self._is_hoisted(position, loop):
            found.unclear[position] = "ptxas has moved it out of its loop"

    def _is_hoisted(self, position: int, loop: range) -> bool:
        spans = [span for line, span in self.loops if any(self.flow.loop_at(x) == loop for x in self.at_line[line])]
        return bool(spans) and not any(each.offset in span for _, each in self._accesses(position) for span in spans)

    def _conditions(self, position: int, opcodes: re.Pattern[str]) -> set[tuple[int, str, int]]:
        """Copies with equal conditions run in the same lanes."""
        return {
            self.condition[each.offset]
            for _, each in self.copies[self.code[position].line]
            if opcodes.match(each.opcode)
        }

    def _match_condition(self, position: int, block: range) -> None:
        """ptxas may move a load under the guard or into the branch of the store that takes its value."""
        load, own = self.code[position], self._conditions(position, _MEMORY)
        stores = [each for each in self._stores_of(position) if own <= self._conditions(each, _MEMORY)]
        if stores and not any(each in block and self.code[each].guard == load.guard for each in stores):
            self.found.sunk[position] = stores[0]
        elif not stores and not load.guard and any(guard for _, guard, _ in own):
            plain = [
                each
                for each in block
                if self.code[each].opcode in ("st", "bar", "barrier") and not self.code[each].guard
            ]
            if any(
                others and not any(guard for _, guard, _ in others)
                for others in (self._conditions(each, _MEMORY) for each in plain)
            ):
                self.found.unclear[position] = "ptxas has put it under a condition of its own"

    def _stores_of(self, position: int) -> list[int]:
        """Returns the later stores of its loop that a load's value reaches."""
        found, ahead, loop = {position}, [position], self.flow.loop_at(position)
        while ahead and len(found) < 256:
            users = {
                user for result in self.code[ahead.pop(0)].results for user in self.users[result] if user > position
            }
            ahead += sorted(users - found)
            found |= users
        return [
            each
            for each in sorted(found)
            if self.code[each].opcode in ("st", "atom", "red") and self.flow.loop_at(each) == loop
        ]

    def _copies_of_parts(self, position: int) -> int:
        """A vector of which only some elements are used becomes narrower loads."""
        lengths = self._lengths(self.flow.block_at(position)) if self.flow.loop_at(position) else []
        return max(
            (sum(each.values()) for each in lengths), default=len({block for block, _ in self._accesses(position)})
        )

    def _is_absorbed(self, position: int, block: range) -> bool:
        """A store has no machine code of its own if a wider one has taken it in, or a later one has its address."""
        stores = [other for other in block if self.code[other].opcode == "st" and other != position]
        return any(
            any(width_of(each.opcode) > _own_width(self.code[other]) for _, each in self._accesses(other))
            or (other > position and self.code[other].address == self.code[position].address)
            for other in stores
        )

    def _lengths(self, block: range) -> list[Counter[int]]:
        """For each instruction that becomes one in machine code, counts its copies in each block there."""
        simple = ("add", "sub", "mul", "fma", "ld", "st")
        lines = [
            self.code[x].line
            for x in block
            if self.code[x].opcode in simple and len(self.at_line[self.code[x].line]) == 1
        ]
        return [Counter(at for at, each in self.copies[line] if _ONE_FOR_ONE.match(each.opcode)) for line in lines]

    def _match_unrolled(self, block: range, loop: range, positions: list[int]) -> None:
        lengths = Counter[int]()
        for each in [*self._lengths(block), *(Counter(at for at, _ in self._accesses(x)) for x in positions)]:
            lengths |= each
        is_simple = bool(loop) and all(self.code[x].opcode == "bra" for x in loop if x not in block)
        is_simple &= not any(
            self.code[x].opcode in ("bar", "barrier", "mbarrier") or self.code[x].guard for x in block[:-1]
        )
        for position in positions:
            by_length: dict[int, Opcodes] = {}
            for at, length in lengths.items():
                opcodes = Opcodes(each.opcode for where, each in self._accesses(position) if where == at)
                is_simple &= by_length.setdefault(length, opcodes) == opcodes
            self.found.blocks[position] = by_length
        for position in positions:
            if is_simple and (1 in lengths.values() or len(lengths) == 1):  # a lone block has no remainder
                self.found.unrolled[position] = loop[-1], max(lengths.values())
            else:
                self.found.unclear[position] = "ptxas has made several forms of it, and which one runs cannot be told"


def match(program: Program, machine: list[sass.Instruction]) -> MachineCode:
    return _Matcher(program, machine).match()
