"""Prints kernel IR as CUDA C++ with inline PTX. It makes no decisions, and its output includes no header."""

from collections.abc import Sequence
from dataclasses import dataclass

from matweld.codegen.constants import named_constants
from matweld.codegen.expr import SMEM, Binary, Element, Named, Var, constant
from matweld.codegen.ir import Assign, Comment, Declare, For, If, InstructionCall, KernelIR, Let, Remark, Statement
from matweld.codegen.launch import CountersParam, ScratchParam
from matweld.codegen.lines import WIDTH, code_lines, prose_lines
from matweld.codegen.text import c_text
from matweld.codegen.unused import unused_lets
from matweld.codegen.wrappers import wrappers

TYPES = (
    "using u16 = unsigned short;",
    "using u32 = unsigned;",
    "using u64 = unsigned long long;",
    "struct alignas(64) TensorMap { char opaque[128]; };",
)


@dataclass(frozen=True)
class Source:
    text: str
    lines: dict[Statement, int]  # where each statement was printed, counted from 1


def print_cuda(kernel: KernelIR, is_whole_file: bool = True) -> Source:
    """A kernel that is only a part of a file has C++ linkage, and finds `TYPES` defined."""
    constants = [line for x in named_constants(kernel.body) for line in _constant(x)]
    printer = _Printer(unused_lets(kernel.body))
    for section in (_header(kernel), TYPES if is_whole_file else (), *wrappers(kernel.body), constants):
        printer.lines += [*section, ""] if section else []
    printer.lines += _opening(kernel, 'extern "C" ' if is_whole_file else "")
    printer.block(kernel.body, "  ")
    return Source("\n".join([*printer.lines, "}", ""]), printer.positions)


def _constant(x: Named) -> list[str]:
    text = f"constexpr int {x.name} = {x.value:#x};" if x.value >> 20 else f"constexpr int {x.name} = {x.value};"
    return [f"{text}  // {x.note}"] if len(f"{text}  // {x.note}") <= WIDTH else [*prose_lines(x.note, "// "), text]


def _header(kernel: KernelIR) -> list[str]:
    launch, texts = kernel.launch, list(kernel.summary)
    if launch.derived:
        texts += ["The host computes:", *(f"  {var.name} = {c_text(value)}" for var, value in launch.derived)]
    texts.append(f"Launch {c_text(launch.grid)} CTAs of {launch.threads} threads.")
    for param in launch.params:
        if isinstance(param, ScratchParam):
            texts.append(f"{param.var.name} points to {c_text(param.bytes)} bytes, which may hold anything.")
        elif isinstance(param, CountersParam):
            texts.append(f"{param.var.name} points to {c_text(param.bytes)} bytes of zeros, which stay zeros.")
    if kernel.buffers:
        texts.append(f"Each CTA uses {kernel.launch.smem_bytes} bytes of dynamic shared memory.")
    if not kernel.fmad:
        texts.append("Compile with --fmad=false.")
    return [line for text in texts for line in prose_lines(text, "// ", "    ")]


def parameter_list(kernel: KernelIR) -> str:
    return ", ".join(
        f"{'const __grid_constant__ ' if p.var.type == 'TensorMap' else ''}{p.var.type} {p.var.name}"
        for p in kernel.launch.params
    )


def _opening(kernel: KernelIR, linkage: str) -> list[str]:
    cluster = f" __cluster_dims__({kernel.launch.cluster}, 1, 1)" if kernel.launch.cluster > 1 else ""
    bounds = f"{kernel.launch.threads}, {kernel.launch.least_resident}"
    lines = [f"{linkage}__global__{cluster} void __launch_bounds__({bounds})", f"{kernel.name}("]
    lines += code_lines(parameter_list(kernel) + ") {", "    ", hanging="")
    if kernel.buffers:
        lines.append("  extern __shared__ __align__(1024) char shared_memory[];")
        lines.append(f"  const u32 {SMEM.name} = __cvta_generic_to_shared(shared_memory);")
    return lines


class _Printer:
    def __init__(self, unused: set[Statement]) -> None:
        self.unused = unused
        self.lines: list[str] = []
        self.positions: dict[Statement, int] = {}
        self.remark = ""  # the comment that the next line of code gets

    def block(self, body: Sequence[Statement], indent: str) -> None:
        for before, statement, after in zip([None, *body], body, [*body[1:], None], strict=False):
            match statement:
                case Let() if statement in self.unused:
                    self.remark, self.positions[statement] = "", len(self.lines) + 1
                case Remark(text):
                    self.remark = text
                case Comment(text):
                    if before is not None:
                        self.lines.append("")
                    self.lines += prose_lines(text, f"{indent}// ")
                case For(var, start, stop, step, unrolled, inner, following):
                    advance = f"++{var.name}" if constant(step) == 1 else f"{var.name} += {c_text(step)}"
                    advance = advance if following is None else f"{var.name} = {c_text(following)}"
                    head = f"for (u32 {var.name} = {c_text(start)}; {var.name} < {c_text(stop)}; {advance})"
                    self.line("#pragma unroll" if unrolled else "#pragma unroll 1", indent)
                    self.compound(head, inner, [], indent, statement)
                case If(condition, inner, otherwise) if before is not None and _is_increment_and_test(
                    before, statement
                ):
                    self.compound(f"if (++{c_text(condition)})", inner, otherwise, indent, before, statement)
                case If(condition, inner, otherwise):
                    self.compound(f"if ({c_text(condition)})", inner, otherwise, indent, statement)
                case _ if not _is_increment_and_test(statement, after):
                    self.line(_simple(statement), indent, statement)

    def compound(
        self, head: str, body: Sequence[Statement], otherwise: Sequence[Statement], indent: str, *printed: Statement
    ) -> None:
        if not otherwise and _is_short(body):
            inner = " ".join(map(_simple, body))
            text = f"{head} {inner}" if len(body) == 1 else f"{head} {{ {inner} }}"
            if len(indent + text) <= WIDTH:
                return self.line(text, indent, *printed, *body)
        self.line(f"{head} {{", indent, *printed)
        self.block(body, indent + "  ")
        if otherwise:
            self.line("} else {", indent)
            self.block(otherwise, indent + "  ")
        self.line("}", indent)

    def line(self, text: str, indent: str, *printed: Statement) -> None:
        remark, self.remark = self.remark, ""
        if remark and printed and len(f"{indent}{text}  // {remark}") <= WIDTH:
            text += f"  // {remark}"
        elif remark:
            self.lines += prose_lines(remark, f"{indent}// ")
        self.positions |= dict.fromkeys(printed, len(self.lines) + 1)
        self.lines += code_lines(text, indent)


def _is_increment_and_test(first: Statement, second: Statement | None) -> bool:
    """Says whether `first` increments a variable that `second` compares, which C spells `if (++x == end)`."""
    match first, second:
        case Assign(Var() as var, Binary("+", left, one)), If(Binary("==", compared, end)):
            return left is var is compared and constant(one) == 1 and constant(end) is not None
    return False


def _is_short(body: Sequence[Statement]) -> bool:
    """Says whether a body may share the line of its `if` or `for`."""
    match body:
        case [InstructionCall() | Assign()] | [Assign(Var()), Assign(Var())]:
            return True
    return False


def _simple(statement: Statement) -> str:
    match statement:
        case Let(var, value, mutable):
            declared = var.type if mutable else "char* const" if var.type == "char*" else f"const {var.type}"
            return f"{declared} {var.name} = {c_text(value)};"
        case Declare(array):
            return f"{array.type} {array.name}[{array.size}];"
        case Assign(target, Binary(op, left, right)) if left is target:
            return f"{c_text(target)} {op}= {c_text(right)};"
        case Assign(target, value):
            return f"{c_text(target)} = {c_text(value)};"
        case InstructionCall(instruction, args):
            texts = (
                f"&{c_text(arg)}" if operand.count and isinstance(arg, Element) else c_text(arg)
                for operand, arg in zip(instruction.operands, args, strict=True)
            )
            return f"{instruction.name}({', '.join(texts)});"
    raise TypeError(f"{type(statement).__name__} holds other statements")
