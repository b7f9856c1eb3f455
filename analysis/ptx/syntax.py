"""Splits the text of a PTX module into its variables and functions, and each function into statements."""

import bisect
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from matweld.fusion.errors import InputError, shortened

MAX_BYTES = 8 << 20
MAX_STATEMENTS = 400_000

NAME = r"[A-Za-z_$%][\w$]*+"
_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*+(?:
      (?P<brace>[{{}}])
    | (?P<label>{NAME})\s*+:(?!:)
    | (?P<directive>\.(?:version|target|address_size|loc|file)\b[^\n;{{}}]*+)
    | (?P<section>\.section\b[^{{}}]*+\{{[^}}]*+\}})
    | (?P<function>(?:\.(?:visible|weak|extern)\s++)*+\.(?:entry|func)\b[^{{;]*+)
    | (?P<plain>[^;]*+);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(
    rf"\.(entry|func)\s*+(?:\.attribute\s*+\([^)]*+\)++\s*+)?(?:\(([^()]*+)\)\s*+)?({NAME})\s*+(?:\(([^()]*+)\))?(.*)",
    re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
_DIMENSIONS = re.compile(r"\.(reqntid|maxntid|reqnctapercluster)\s++(\d{1,9}(?:\s*+,\s*+\d{1,9}){0,2})")


class Statement(NamedTuple):
    kind: str  # brace, label, directive or plain
    text: str
    line: int


@dataclass
class Function:
    name: str
    is_kernel: bool
    line: int
    results: list[str]  # their declarations
    params: list[str]
    dimensions: dict[str, tuple[int, ...]]  # by directive, such as reqntid
    body: list[Statement] = field(default_factory=list)  # empty for one that is only declared


@dataclass
class Module:
    name: str  # for messages
    text: str
    target: str = ""
    files: dict[int, str] = field(default_factory=dict)
    declarations: list[Statement] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)
    comments: dict[int, str] = field(default_factory=dict)  # by line

    def error(self, line: int, text: str) -> InputError:
        return InputError(f"line {line} of {self.name} {text}")


def parse(text: str, name: str) -> Module:
    if len(text) > MAX_BYTES:
        raise InputError(f"{name} has {len(text):,} bytes, and the limit is {MAX_BYTES:,}")
    module, code = Module(name, text), _COMMENT.sub(_blanked, text).rstrip()
    line_ends = [match.start() for match in re.finditer("\n", text)]
    for match in _COMMENT.finditer(text):
        if match[0].startswith("//"):
            module.comments[bisect.bisect(line_ends, match.start()) + 1] = match[0][2:].strip()
    function, depth, position, statements = None, 0, 0, 0
    while position < len(code):
        if (statements := statements + 1) > MAX_STATEMENTS:
            raise InputError(f"{name} has more than the limit of {MAX_STATEMENTS:,} statements")
        if (found := _STATEMENT.match(code, position)) is None:
            rest = code[position:].lstrip()
            line = bisect.bisect(line_ends, len(code) - len(rest)) + 1
            raise module.error(line, f"is not PTX: no semicolon ends {shortened(rest.splitlines()[0])!r}")
        kind, position = str(found.lastgroup), found.end()
        statement = Statement(kind, found[kind].strip(), bisect.bisect_left(line_ends, found.start(kind)) + 1)
        if function and (depth or statement.text == "{"):
            depth += {"{": 1, "}": -1}.get(statement.text, 0)
            function.body.append(statement)
            function = function if depth else None
        elif kind == "function":
            function = _function(module, statement)
        elif kind == "directive":
            _directive(module, statement.text)
        elif kind == "plain" and statement.text[:1] in ("", "."):
            module.declarations.append(statement)
        elif kind != "section":
            raise module.error(statement.line, f"is not PTX: {shortened(statement.text)!r} is outside any function")
    if function and depth:
        raise module.error(function.line, f"starts {function.name}, which never ends; is the file cut short?")
    if not module.target:
        raise InputError(f"{name} is not PTX: it has no .target")
    return module


def _blanked(match: re.Match[str]) -> str:
    """Comments become spaces, so that every position stays. So does what a string holds of PTX's punctuation."""
    return re.sub("[;{}]", "?", match[0]) if match[0][0] == '"' else re.sub(r"[^\n]", " ", match[0])


def _unescaped(match: re.Match[bytes]) -> bytes:
    """A compiler writes each byte of a path that is not ASCII in octal."""
    return bytes([int(match[1], 8)]) if match[1] else match[2]


def _directive(module: Module, text: str) -> None:
    if found := re.match(r'\.file\s+(\d{1,9})\s+"((?:[^"\\]|\\.)*+)"', text):
        module.files[int(found[1])] = _ESCAPE.sub(_unescaped, found[2].encode()).decode(errors="replace")
    elif found := re.match(r"\.target\s+(sm_\d{2,3}[a-z]?)\b", text):
        module.target = found[1]


def _function(module: Module, statement: Statement) -> Function:
    start = statement.text.index(".entry" if ".entry" in statement.text else ".func")
    if (found := _HEADER.match(statement.text, start)) is None:
        raise module.error(statement.line, f"is not PTX: {shortened(statement.text)!r} names no function")
    kind, results, name, params, rest = found.groups()
    lists = ([each.strip() for each in (text or "").split(",") if each.strip()] for text in (results, params))
    dimensions = {key: tuple(map(int, sizes.split(","))) for key, sizes in _DIMENSIONS.findall(rest)}
    function = Function(name, kind == "entry", statement.line, next(lists), next(lists), dimensions)
    if name not in module.functions or not module.functions[name].body:
        module.functions[name] = function
    return function
