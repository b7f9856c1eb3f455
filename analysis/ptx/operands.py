"""The operands and declarations of PTX."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from matweld.analysis.ptx.syntax import NAME
from matweld.fusion.errors import shortened


class Unsupported(Exception):
    """Valid PTX, perhaps, but of a form that is not modelled. The message completes "not analysed, because"."""


@dataclass(eq=False)
class Register:
    name: str
    bits: int  # 1 for a predicate


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    size: int  # 0 for dynamic shared memory
    alignment: int
    type: str  # of an element
    initial: str | None = None


@dataclass(eq=False)
class Label:
    name: str
    position: int = -1  # of the instruction that follows it
    choices: tuple["Label", ...] = ()  # those of a .branchtargets


class Negated(NamedTuple):
    register: Register


class Address(NamedTuple):
    base: Register | Variable | None
    offset: int
    coordinates: list[Any]  # of a box, if `base` points to a tensor map


# A list is a vector, or the two results of `p|q`. None is the sink `_`.
Operand = Any
Declared = Register | Variable | Label

_TOKEN = re.compile(rf"{NAME}(?:\.\w++)?|\.?\d(?:(?<!\w\w)[xXfFdD]\w++|[eE][-+]\d|[\w.])*+|<<|\S")
_CLOSING = {"{": "}", "(": ")", "[": "]"}
_DECLARATION = re.compile(r"((?:\.[\w:]++\s*+(?:\d{1,9}\s++)?|\([^)]*+\)\s*+)++)([^=]*+)(?:=(.*))?", re.DOTALL)
_DECLARED = re.compile(rf"\s*+({NAME})\s*+(?:<\s*+(\d{{1,9}})\s*+>|((?:\[\s*+\w{{0,12}}\s*+\]\s*+)*+))\s*+")
TYPE = re.compile(r"pred|[bsu](?:1|4|8|16|32|64|128|1024)|[su]16x2|b?f16(?:x2)?|t?f32(?:x2)?|f64|e[245]m[123](?:x2)?")


def bits_of(kind: str) -> int:
    """The width of a type, such as 32 for f16x2."""
    single, _, count = kind.partition("x")
    if single == "pred":
        return 1
    if single[0] == "e":  # a sign, and the bits of the exponent and of the mantissa
        return (1 + int(single[1]) + int(single[3])) * int(count or 1)
    return int(single.lstrip("bsutf")) * int(count or 1)


def number(text: str) -> Any:
    """Reads a literal: an integer, or a NumPy float of the width that it was written in."""
    try:
        if found := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):
            size = len(text) // 2 - 1
            return np.array(int(found[1] or found[2], 16), f"u{size}").view(f"f{size}")[()]
        if re.fullmatch(r"-?(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|\d{1,22})U?", text):
            return int(text.removesuffix("U"), 8 if re.match(r"-?0\d", text) else 0)
        return np.float64(float(text))
    except ValueError:
        raise Unsupported(f"{shortened(text)!r} is no number") from None


def declared(text: str) -> Iterator[tuple[Register | Variable, int | None]]:
    """Yields what a declaration declares, with the count of a range of registers such as `%r<9>`."""
    if (found := _DECLARATION.fullmatch(text)) is None:
        return
    words = re.findall(r"\.([\w:]+)", found[1])
    space = next((word for word in words if word in ("reg", "param", "shared", "local", "const", "global")), None)
    kind = next(filter(TYPE.fullmatch, words), None)
    if space is None or kind is None:
        return
    lanes = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    size = max(1, bits_of(kind) // 8) * lanes
    aligned = re.search(r"\.align\s+(\d+)", found[1].partition(".ptr")[0])
    for each in filter(None, map(_DECLARED.fullmatch, found[2].split(","))):
        if space != "reg":
            counts = [number(count.strip() or "0") for count in re.findall(r"\[([^\]]*)\]", each[3] or "")]
            alignment = max(1, int(aligned[1])) if aligned else size
            if all(isinstance(count, int) for count in counts):
                yield Variable(each[1], space, size * math.prod(counts), alignment, kind, found[3]), None
        elif lanes == 1 and bits_of(kind) in (1, 8, 16, 32, 64):
            yield Register(each[1], bits_of(kind)), int(each[2]) if each[2] else None


class _Reader:
    def __init__(self, text: str, find: Callable[[str], Any]) -> None:
        self._tokens, self._find = ["", *reversed(_TOKEN.findall(text))], find

    def _accepts(self, token: str) -> bool:
        found = self._tokens[-1] == token
        if found and token:
            self._tokens.pop()
        return found

    def listed(self, closing: str, depth: int = 0) -> list[Operand]:
        items: list[Operand] = []
        while not self._accepts(closing):
            if (items and not self._accepts(",")) or depth > 8:
                raise Unsupported("its operands are in a form that is not known")
            item = self._sum(depth)
            items.append([item, self._sum(depth)] if self._accepts("|") else item)
        return items

    def _sum(self, depth: int) -> Operand:
        total = self._term(depth)
        while (sign := self._tokens[-1]) in ("+", "-") and self._accepts(sign):
            offset = self._term(depth)
            if not isinstance(offset, int) or not isinstance(total, int | Register | Variable | Address):
                raise Unsupported("it has an expression that is not known")
            offset = -offset if sign == "-" else offset
            total = total + offset if isinstance(total, int) else _address([total], offset)
        return total

    def _term(self, depth: int) -> Operand:
        value = self._primary(depth)
        while isinstance(value, int) and (operator := self._tokens[-1]) in ("*", "<<") and self._accepts(operator):
            if not isinstance(other := self._primary(depth), int):
                raise Unsupported("it has an expression that is not known")
            value = (value * other if operator == "*" else value << other % 64) % 2**64
        return value

    def _primary(self, depth: int) -> Operand:
        is_negative, is_negated = self._accepts("-"), self._accepts("!")
        token = self._tokens.pop() if self._tokens[-1] else ""
        value: Operand
        if token in _CLOSING:
            value = self.listed(_CLOSING[token], depth + 1)
            is_number = token == "(" and len(value) == 1 and isinstance(value[0], int)
            value = _address(value) if token == "[" else value[0] if is_number else value
        elif re.match(NAME, token):
            value = None if token == "_" else 32 if token == "WARP_SZ" else self._find(token)
        else:
            value = number(token)
        if (is_negative and not isinstance(value, int | np.floating)) or (
            is_negated and not isinstance(value, Register)
        ):
            raise Unsupported("it has an expression that is not known")
        return -value if is_negative else Negated(value) if is_negated else value


def _address(parts: list[Operand], offset: int = 0) -> Address:
    match parts:
        case [Address(base, own, _), *rest] if all(isinstance(part, list) for part in rest):
            return Address(base, own + offset, rest[0] if rest else [])
        case [Register() | Variable() as base, *rest]:
            return _address([Address(base, 0, []), *rest], offset)
        case [int(own)]:
            return Address(None, own, [])
    raise Unsupported("its address is in a form that is not known")


def read_operands(text: str, find: Callable[[str], Any]) -> list[Operand]:
    """`find` looks a name up."""
    if len(text) > 1 << 16:
        raise Unsupported("it has too many operands")
    return _Reader(text, find).listed("")


def named_in(operand: Operand) -> Iterator[Any]:
    """Yields the registers, variables and labels that an operand names."""
    if isinstance(operand, list | tuple):
        for part in operand:
            yield from named_in(part)
    elif isinstance(operand, Declared):
        yield operand
