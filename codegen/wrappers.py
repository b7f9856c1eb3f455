"""The device functions that a printed kernel calls: one for each instruction, primitive and function that it uses."""

from collections.abc import Iterator, Sequence
from string import Template

from matweld.codegen.expr import Call, Function, Primitive
from matweld.codegen.ir import Instruction, InstructionCall, Operand, Statement, expressions, walk
from matweld.codegen.lines import WIDTH, code_lines, prose_lines
from matweld.codegen.text import c_text

DEVICE = "__device__ __forceinline__"
CONSTRAINTS = {"u16": "h", "u32": "r", "bool": "r", "u64": "l", "char*": "l", "TensorMap": "l", "float": "f"}


def wrappers(body: Sequence[Statement]) -> Iterator[list[str]]:
    """Yields the lines of the instructions, the primitives and then the functions, which may call only primitives."""
    instructions = {statement.instruction for statement in walk(body) if isinstance(statement, InstructionCall)}
    called = {node.callee for node in expressions(body) if isinstance(node, Call)}
    functions = [callee for callee in called if isinstance(callee, Function)]
    called |= {node.callee for x in functions for node in x.walk() if isinstance(node, Call)}
    primitives = [callee for callee in called if isinstance(callee, Primitive) and callee.ptx]
    for group in (map(_instruction, instructions), map(_primitive, primitives), map(_function, functions)):
        yield [line for _, lines in sorted(set(group)) for line in lines]


_Definition = tuple[str, tuple[str, ...]]  # a name, and the lines that define it


def _instruction(instruction: Instruction) -> _Definition:
    def declared(operand: Operand) -> str:
        if operand.type == "TensorMap":
            return f"const TensorMap& {operand.name}"
        return f"{operand.type}{'*' if operand.count else '' if operand.mode == 'in' else '&'} {operand.name}"

    body = _asm(instruction.ptx, instruction.operands, volatile=True)
    return _definition("void", instruction.name, list(map(declared, instruction.operands)), body)


def _primitive(primitive: Primitive) -> _Definition:
    result = Operand("result", "u32" if primitive.type == "bool" else primitive.type, "out")
    operands = (result, *(Operand(param.name, param.type) for param in primitive.params))
    body = [f"{result.type} result;", *_asm(primitive.ptx, operands, bool(primitive.implicit)), "return result;"]
    return _definition(primitive.type, primitive.name, [f"{x.type} {x.name}" for x in primitive.params], body)


def _function(function: Function) -> _Definition:
    statements = [f"const {var.type} {var.name} = {c_text(value)};" for var, value in function.lets]
    statements.append(f"return {c_text(function.result)};")
    body = [line for statement in statements for line in code_lines(statement, width=WIDTH - 2)]
    params = [f"{x.type} {x.name}" for x in function.params]
    return _definition(function.type, function.name, params, body, function.note)


def _definition(result: str, name: str, params: Sequence[str], body: Sequence[str], note: str = "") -> _Definition:
    opening = f"{DEVICE} {result} {name}({', '.join(params)}) {{"
    lines = [f"{opening} {' '.join(body)} }}"]
    if len(lines[0]) > WIDTH:
        lines = [*code_lines(opening), *(f"  {line}" for line in body), "}"]
    return name, (*(prose_lines(note, "// ") if note else ()), *lines)


def _asm(ptx: str, operands: Sequence[Operand], volatile: bool) -> list[str]:
    """Returns the lines of an asm statement. Inline PTX numbers the output operands first."""
    written: list[str] = []
    read: list[str] = []
    numbers = {}
    for operand in sorted(operands, key=lambda operand: operand.mode == "in"):
        name = f"&{operand.name}" if operand.type == "TensorMap" else operand.name
        values = [f"{name}[{i}]" for i in range(operand.count)] or [name]
        placeholders = ", ".join(f"%{len(written) + len(read) + i}" for i in range(len(values)))
        numbers[operand.name] = f"{{{placeholders}}}" if operand.count else placeholders
        constraint = {"in": "", "out": "=", "inout": "+"}[operand.mode] + CONSTRAINTS[operand.type]
        (read if operand.mode == "in" else written).extend(f'"{constraint}"({value})' for value in values)

    text = Template(ptx.replace("%", "%%")).substitute(numbers)
    pieces = [piece for line in text.splitlines() for piece in prose_lines(line, width=WIDTH - 12)]
    strings = [f'"{piece} "' for piece in pieces[:-1]] + [f'"{"".join(pieces[-1:])}"']
    parts = [f": {part}".strip() for part in (", ".join(written), ", ".join(read), '"memory"')[: 2 + volatile]]
    opening, tail = "asm volatile(" if volatile else "asm(", " ".join(parts) + ");"
    if len(strings) == 1 and len(f"  {opening}{strings[0]} {tail}") <= WIDTH:
        return [f"{opening}{strings[0]} {tail}"]
    tails = [tail] if len(tail) <= WIDTH - 6 else [parts[0], " ".join(parts[1:]) + ");"]
    return [opening, *(line for text in strings + tails for line in prose_lines(text, "    ", "  ", WIDTH - 2))]
