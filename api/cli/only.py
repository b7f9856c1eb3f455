"""The flag `--only`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from matweld.fusion.errors import InputError

Item = TypeVar("Item")


def selected(items: Sequence[Item], only: str, labels: Callable[[Item], tuple[str, str]]) -> list[Item]:
    """`labels` gives an item's group and name. `only` lists groups, names or group/name, in any letter case."""
    wanted = {name.strip().lower() for name in only.split(",")} - {""}
    pairs = list(map(labels, items))
    answers = [{x.lower() for x in (group, name, f"{group}/{name}")} for group, name in pairs]
    if unknown := wanted.difference(*answers):
        known = dict.fromkeys(filter(None, [*(group for group, _ in pairs), *(name for _, name in pairs)]))
        raise InputError(f"--only names {min(unknown)!r}, which is none of {', '.join(known)}")
    return [item for item, own in zip(items, answers, strict=True) if not wanted or wanted & own]
