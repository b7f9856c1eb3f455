"""The kernel IR as an indented listing: no wrappers, and each shared-memory access marked."""

from collections.abc import Iterator, Sequence

from matweld.codegen.constants import named_constants
from matweld.codegen.ir import Assign, Comment, Declare, For, If, InstructionCall, KernelIR, Let, Statement
from matweld.codegen.text import c_text


def listing(kernel: KernelIR) -> str:
    lines = [f"kernel {kernel.name}({', '.join(f'{p.var.name}: {p.var.type}' for p in kernel.launch.params)})"]
    lines.append(
        f"  launch grid={c_text(kernel.launch.grid)} cluster={kernel.launch.cluster} threads={kernel.launch.threads}"
    )
    lines += [f"  host {var.name} = {c_text(value)}" for var, value in kernel.launch.derived]
    lines += [f"  shared {buffer.name}: {buffer.size} bytes at {buffer.offset}" for buffer in kernel.buffers]
    lines += [f"  constant {x.name} = {x.value}" for x in named_constants(kernel.body)]
    return "\n".join([*lines, *_block(kernel.body)])


def _block(body: Sequence[Statement]) -> Iterator[str]:
    for statement in body:
        yield from (f"  {line}" for line in _statement(statement))


def _statement(statement: Statement) -> Iterator[str]:
    match statement:
        case Comment(text):
            yield f"# {text}"
        case Let(var, value, mutable):
            yield f"{'var' if mutable else 'let'} {var.name}: {var.type} = {c_text(value)}"
        case Declare(array):
            yield f"registers {array.name}: {array.type}[{array.size}]"
        case Assign(target, value):
            yield f"{c_text(target)} = {c_text(value)}"
        case For(var, start, stop, step, unrolled, body, following):
            advance = c_text(step) if following is None else f"then {c_text(following)}"
            bounds = f"{c_text(start)}, {c_text(stop)}, {advance}"
            yield f"{'unrolled ' if unrolled else ''}for {var.name} in range({bounds}):"
            yield from _block(body)
        case If(condition, body, otherwise):
            yield f"if {c_text(condition)}:"
            yield from _block(body)
            if otherwise:
                yield "else:"
                yield from _block(otherwise)
        case InstructionCall(instruction, args):
            accesses = [
                f"{'writes' if operand.smem_access.write else 'reads'} {operand.name} as {operand.smem_access.kind}"
                for operand in instruction.operands
                if operand.smem_access
            ]
            call = f"{instruction.name}({', '.join(map(c_text, args))})"
            yield f"{call}  <{'; '.join(accesses)}>" if accesses else call
