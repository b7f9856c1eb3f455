"""Warnings that point at the user's line, however deep in matweld or PyTorch they arise."""

import sys
import traceback
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    packages = (frame.f_globals.get("__name__", "").split(".")[0] for frame, _ in traceback.walk_stack(sys._getframe()))
    levels = (level for level, package in enumerate(packages, start=1) if package not in ("matweld", "torch"))
    warnings.warn(message, category, stacklevel=next(levels, 2))
