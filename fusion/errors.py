"""The error family. A message gives the rule, the offending value and a legal alternative."""

import re

MAX_WORD, MAX_LINE, MAX_MESSAGE = 300, 2000, 10_000  # characters


def counted(count: float, noun: str) -> str:
    """For messages and reports: "1 tile", "2,048 tiles"."""
    return f"{round(count):,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, limit: int = 60) -> str:
    """Keeps both ends of a text that is longer than `limit`."""
    kept = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:kept]}...{text[-kept:]}"


class MatweldError(Exception):
    """The base of every error that matweld raises."""

    def __str__(self) -> str:
        """A message may quote input of any size, so its words, its lines and its whole length are bounded."""
        words = re.sub(r"\S+", lambda word: shortened(word[0], MAX_WORD), super().__str__())
        return shortened("\n".join(shortened(line, MAX_LINE) for line in words.split("\n")), MAX_MESSAGE)


class DefinitionError(MatweldError):
    """A fusion's definition breaks a rule."""


class InputError(MatweldError):
    """The inputs, a file or a flag do not fit."""


class ScheduleError(MatweldError):
    """No kernel exists for these params and this problem."""


class SimulationError(MatweldError):
    """The simulator found a fault in a kernel, or was given more work than its limit.

    `kind` is one of those in docs/kernels.md, and `lines` are those of the printed CUDA that the message names.
    """

    def __init__(self, message: str, kind: str = "", lines: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.kind, self.lines = kind, lines


class CudaError(MatweldError):
    """NVRTC or the CUDA driver refused a request."""


class BankConflictWarning(UserWarning):
    """Forced params gave a kernel with shared-memory bank conflicts."""
