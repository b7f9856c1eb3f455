"""The tuning file: JSON Lines, with a winner on each line. docs/scheduling.md gives the format.

Lines are only ever added, each by one write. So nothing in the file is lost, and processes can share it.
"""

import functools
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from matweld.fusion.caller import warn
from matweld.fusion.errors import InputError, ScheduleError, shortened
from matweld.runtime.steps import Tuned
from matweld.scheduler.params import FIELDS, MatmulParams
from matweld.version import __version__

VERSION = 1
MAX_BYTES = 16 << 20
# A record that lacks one of these was timed without it.
LATER_PARAMS = dict.fromkeys(("stream_k", "dynamic_tiles", "pipelined_inputs"), False)
_CONFLICT = b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>"
_KINDS = {
    "card": (str, "text"),
    "problem": (str, "text"),
    "microseconds": (int | float, "a number"),
    "untuned_microseconds": (int | float, "a number"),
    "params": (dict, "an object"),
}


Entries = dict[tuple[str, str], Tuned]  # by `key`
_unsaved = defaultdict[Path, Entries](dict)  # the winners that could not be written, by file


class _LaterVersion(ValueError):
    pass


def key(card: str, problem: str) -> tuple[str, str]:
    return _plain(card), _plain(problem)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def path() -> Path:
    return Path(os.path.expanduser(os.environ.get("MATWELD_TUNING_FILE") or "matweld-tuning.jsonl"))


def read() -> Entries:
    """Reads the tuning file. Of two lines for one card and problem, the later one counts."""
    try:
        with path().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        content = b""
    except OSError as error:
        raise InputError(f"the tuning file {path()} cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"the tuning file {path()} is larger than {MAX_BYTES >> 20} MiB, which is the limit")
    return _unsaved[path()] | _entries(path(), content)


@functools.lru_cache(maxsize=1)
def _entries(file: Path, content: bytes) -> Entries:
    entries = Entries()
    for number, line in enumerate(content.splitlines(), start=1):
        source = f"{file}, line {number}"
        if line.startswith(_CONFLICT):
            raise InputError(
                f"the tuning file {source}: it marks a merge conflict. Delete the marker lines, and keep both sides"
            )
        try:
            if text := line.decode("utf-8-sig").strip():
                entries |= _entry(json.loads(text), source)
        except (ValueError, RecursionError, ScheduleError) as error:
            remedy = "upgrade matweld" if isinstance(error, _LaterVersion) else "mend or delete that line"
            raise InputError(
                f"the tuning file {source}: {_cause(error)}. The file was left as it is; {remedy}, or set"
                " MATWELD_TUNING_FILE to another file"
            ) from None
    return entries


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not one whole JSON object ({error.msg}, at column {error.colno})"
    return "it is not text in UTF-8" if isinstance(error, UnicodeError) else str(error)


def _entry(fields: Any, source: str) -> Entries:
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise ValueError('it must be an object with a whole number as its "version"')
    if fields["version"] != VERSION:
        fault = _LaterVersion if fields["version"] > VERSION else ValueError
        raise fault(f"its version is {fields['version']}, and this release of matweld reads version {VERSION}")
    for name, (kind, words) in _KINDS.items():
        if not isinstance(fields.get(name), kind):
            raise ValueError(f'it needs {words} as its "{name}"')
    if unknown := fields["params"].keys() - FIELDS.keys():
        raise ValueError(f"{shortened(min(unknown))!r} is no param")
    card, problem, microseconds, untuned, params = (fields[name] for name in _KINDS)
    params = MatmulParams(**LATER_PARAMS | params)
    return {key(card, problem): Tuned(microseconds, untuned, params, source)}


def append(card: str, problem: str, winner: Tuned) -> None:
    values = card, problem, winner.microseconds, winner.untuned_microseconds, winner.params.given()
    fields = {"version": VERSION, **dict(zip(_KINDS, values, strict=True)), "release": __version__}
    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        with path().open("a+b", buffering=0) as file:
            file.seek(max(0, file.tell() - 1))
            is_ended = file.read(1) in (b"", b"\n")
            line = (b"" if is_ended else b"\n") + json.dumps(fields).encode() + b"\n"
            if (written := file.write(line)) < len(line):
                file.truncate(file.tell() - written)
                raise OSError("there is no room for the whole line")
    except OSError as error:
        _unsaved[path()][key(card, problem)] = winner
        warn(f"{path()} cannot be written, so this winner is not kept: {error}\n{json.dumps(fields)}")
