"""Prints kernel IR as CUDA C++ with inline PTX. It makes no decisions, and its output includes no header."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import Template

from matweld.codegen.expr import SMEM, Binary, Call, Callee, Element, Expr, Function, Primitive, constant
from matweld.codegen.ir import (
    Assign,
    Comment,
    Declare,
    For,
    If,
    Instruction,
    Issue,
    KernelIR,
    Let,
    Operand,
    Statement,
)
from matweld.codegen.text import c_text

WIDTH = 120
DEVICE = "__device__ __forceinline__"
TYPES = """\
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(64) TensorMap { char opaque[128]; };"""
CONSTRAINTS = {"u16": "h", "u32": "r", "bool": "r", "u64": "l", "char*": "l", "TensorMap": "l", "float": "f"}


@dataclass(frozen=True)
class Source:
    text: str
    lines: dict[Statement, int]  # where each statement was printed, counted from 1


def print_cuda(kernel: KernelIR) -> Source:
    printer = _Printer()
    printer.block(kernel.body, 1)
    params = ", ".join(
        f"{'const __grid_constant__ ' * (p.var.type == 'TensorMap')}{p.var.type} {p.var.name}" for p in kernel.params
    )
    cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" * (kernel.cluster > 1)
    launch = (
        f"Launch {c_text(kernel.grid)} CTAs of {kernel.threads} threads, with {kernel.smem_bytes} bytes of dynamic"
        " shared memory." + " Compile with --fmad=false." * (not kernel.contracts)
    )
    head = [
        *(line for text in (*kernel.summary, launch) for line in _wrapped(text, "// ")),
        "",
        TYPES,
        "",
        *printer.helpers.values(),
        "",
        f'extern "C" __global__{cluster} void __launch_bounds__({kernel.threads}, 1) {kernel.name}(',
        *_wrapped(params + ") {", "    "),
    ]
    if kernel.buffers:
        head.append("  extern __shared__ __align__(1024) char shared_memory[];")
        head.append(f"  const u32 {SMEM.name} = __cvta_generic_to_shared(shared_memory);")
    offset = "\n".join(head).count("\n") + 1
    text = "\n".join([*head, *printer.lines, "}", ""])
    return Source(text, {statement: offset + line for statement, line in printer.positions.items()})


def _wrapped(text: str, prefix: str, hanging: str = "", width: int = WIDTH) -> list[str]:
    """Breaks after a comma where there is one, and otherwise at a space."""
    lines, indent = [], prefix
    while len(indent + text) > width:
        room = width - len(indent)
        end = text.rfind(", ", room // 2, room + 1) + 1 or text.rfind(" ", 0, room + 1)
        if end <= 0:
            break
        lines.append(indent + text[:end])
        text, indent = text[end + 1 :], prefix + hanging
    return [*lines, indent + text]


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.positions: dict[Statement, int] = {}
        self.helpers: dict[Instruction | Callee, str] = {}

    def block(self, body: Sequence[Statement], depth: int) -> None:
        for statement in body:
            self.statement(statement, depth)

    def statement(self, statement: Statement, depth: int) -> None:
        def line(text: str) -> None:
            self.positions.setdefault(statement, len(self.lines) + 1)
            self.lines += _wrapped(text, "  " * depth, "    ")

        match statement:
            case Comment(text):
                if not self.lines or not self.lines[-1].endswith("{"):
                    self.lines.append("")
                self.lines += _wrapped(text, "  " * depth + "// ")
            case Let(var, value, mutable):
                declared = var.type if mutable else "char* const" if var.type == "char*" else f"const {var.type}"
                line(f"{declared} {var.name} = {self.text(value)};")
            case Declare(array):
                line(f"{array.type} {array.name}[{array.size}];")
            case Assign(target, Binary(op, left, right)) if left is target:
                line(f"{self.text(target)} {op}= {self.text(right)};")
            case Assign(target, value):
                line(f"{self.text(target)} = {self.text(value)};")
            case For(var, start, stop, step, unrolled, body):
                advance = f"++{var.name}" if constant(step) == 1 else f"{var.name} += {self.text(step)}"
                line("#pragma unroll" if unrolled else "#pragma unroll 1")
                line(f"for (u32 {var.name} = {self.text(start)}; {var.name} < {self.text(stop)}; {advance}) {{")
                self.block(body, depth + 1)
                line("}")
            case If(condition, [Issue() as only], []):
                line(f"if ({self.text(condition)}) {self.call(only)}")
                self.positions[only] = self.positions[statement]
            case If(condition, body, otherwise):
                line(f"if ({self.text(condition)}) {{")
                self.block(body, depth + 1)
                if otherwise:
                    line("} else {")
                    self.block(otherwise, depth + 1)
                line("}")
            case Issue():
                line(self.call(statement))

    def call(self, issue: Issue) -> str:
        instruction = issue.instruction
        if instruction not in self.helpers:
            self.helpers[instruction] = _wrapper(instruction)
        args = [
            "&" * (operand.count > 0 and isinstance(arg, Element)) + self.text(arg)
            for operand, arg in zip(instruction.operands, issue.args, strict=True)
        ]
        return f"{instruction.name}({', '.join(args)});"

    def text(self, expr: Expr) -> str:
        for node in expr.walk():
            if isinstance(node, Call) and node.callee not in self.helpers:
                self.define(node.callee)
        return c_text(expr)

    def define(self, callee: Callee) -> None:
        if isinstance(callee, Function):
            body = [f"const {var.type} {var.name} = {self.text(value)};" for var, value in callee.lets]
            body.append(f"return {self.text(callee.result)};")
        elif isinstance(callee, Primitive) and callee.ptx:
            result = Operand("result", "u32" if callee.type == "bool" else callee.type, "out")
            operands = (result, *(Operand(param.name, param.type) for param in callee.params))
            body = [f"{result.type} result;", *_asm(callee.ptx, operands, bool(callee.implicit)), "return result;"]
        else:
            return
        params = ", ".join(f"{param.type} {param.name}" for param in callee.params)
        self.helpers[callee] = _function(f"{callee.type} {callee.name}({params})", body)


def _function(signature: str, body: Sequence[str]) -> str:
    one_line = f"{DEVICE} {signature} {{ {' '.join(body)} }}"
    return one_line if len(one_line) <= WIDTH else "\n  ".join([f"{DEVICE} {signature} {{", *body]) + "\n}"


def _wrapper(instruction: Instruction) -> str:
    def declared(operand: Operand) -> str:
        if operand.type == "TensorMap":
            return f"const TensorMap& {operand.name}"
        return f"{operand.type}{'*' if operand.count else '' if operand.mode == 'in' else '&'} {operand.name}"

    signature = f"void {instruction.name}({', '.join(map(declared, instruction.operands))})"
    return _function(signature, _asm(instruction.ptx, instruction.operands, volatile=True))


def _asm(ptx: str, operands: Sequence[Operand], volatile: bool) -> list[str]:
    """An asm statement, as lines. C wants the written operands first."""
    written: list[str] = []
    read: list[str] = []
    numbers = {}
    for operand in sorted(operands, key=lambda operand: operand.mode == "in"):
        name = "&" * (operand.type == "TensorMap") + operand.name
        values = [f"{name}[{i}]" for i in range(operand.count)] or [name]
        slots = ", ".join(f"%{len(written) + len(read) + i}" for i in range(len(values)))
        numbers[operand.name] = f"{{{slots}}}" if operand.count else slots
        constraint = {"in": "", "out": "=", "inout": "+"}[operand.mode] + CONSTRAINTS[operand.type]
        (read if operand.mode == "in" else written).extend(f'"{constraint}"({value})' for value in values)

    text = Template(ptx.replace("%", "%%")).substitute(numbers)
    pieces = [piece for line in text.splitlines() for piece in _wrapped(line, "", width=WIDTH - 12)]
    strings = [f'"{piece} "' for piece in pieces[:-1]] + [f'"{"".join(pieces[-1:])}"']
    tail = " ".join(f": {part}".strip() for part in (", ".join(written), ", ".join(read), '"memory"')[: 2 + volatile])
    opening = "asm volatile(" if volatile else "asm("
    if len(strings) == 1 and len(opening + strings[0] + tail) < WIDTH - 5:
        return [f"{opening}{strings[0]} {tail});"]
    return [opening, *(f"    {line}" for line in (*strings, *_wrapped(tail + ");", "", width=WIDTH - 6)))]
