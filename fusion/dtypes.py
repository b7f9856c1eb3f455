"""Element types, under nvFuser's names."""

import enum

import torch

from matweld.fusion.errors import InputError


class DataType(enum.Enum):
    Double = torch.float64
    Float = torch.float32
    Half = torch.float16
    BFloat16 = torch.bfloat16
    Float8_e4m3fn = torch.float8_e4m3fn
    Float8_e5m2 = torch.float8_e5m2
    Int = torch.int64
    Int32 = torch.int32
    Short = torch.int16
    Char = torch.int8
    Byte = torch.uint8
    Bool = torch.bool

    def __repr__(self) -> str:
        return f"DataType.{self.name}"

    @property
    def itemsize(self) -> int:
        return self.value.itemsize

    def rounded(self, number: float) -> float:
        """The number as this type holds it. Raises ValueError if it does not fit."""
        try:
            return torch.tensor(number, dtype=self.value, device="cpu").item()
        except (RuntimeError, OverflowError, ValueError):
            raise ValueError(f"{number} does not fit {self!r}") from None


HALF_TYPES = (DataType.Half, DataType.BFloat16)
FP8_TYPES = (DataType.Float8_e4m3fn, DataType.Float8_e5m2)
FLOAT_TYPES = (*HALF_TYPES, DataType.Float)
KERNEL_TYPES = (*FLOAT_TYPES, DataType.Bool)  # what generated maths reads and writes; it holds a Bool as 0.0 or 1.0
READ_TYPES = (*KERNEL_TYPES, DataType.Char, DataType.Byte)

SCALE_BLOCK = 128  # FP8 values that share a scale: along K, and for weights along N too
E4M3_MAX = 448.0
LEAST_AMAX = 2.0**-64  # a block's scale is max(its largest magnitude, this) / E4M3_MAX, so never zero


def data_type(dtype: torch.dtype) -> DataType:
    try:
        return DataType(dtype)
    except ValueError:
        known = ", ".join(str(member.value) for member in DataType)
        raise InputError(f"{dtype} is not a supported dtype; use one of {known}") from None
