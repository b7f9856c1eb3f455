"""matweld compiles a matmul and the operations around it into one GPU kernel that a person can read."""

from matweld import analysis
from matweld.backend.report import backend_report
from matweld.conversion import from_nvfuser
from matweld.definition import FusionDefinition
from matweld.fp8 import quantize_activations, quantize_nvfp4, quantize_weights, scaled_mm
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import (
    BankConflictWarning,
    CudaError,
    DefinitionError,
    InputError,
    MatweldError,
    ScheduleError,
    SimulationError,
)
from matweld.kernel import Kernel
from matweld.program import Program
from matweld.scheduler.params import MatmulParams
from matweld.tracing.fused import fuse

__all__ = [
    "BankConflictWarning",
    "CudaError",
    "DataType",
    "DefinitionError",
    "FusionDefinition",
    "InputError",
    "Kernel",
    "MatmulParams",
    "MatweldError",
    "Program",
    "ScheduleError",
    "SimulationError",
    "analysis",
    "backend_report",
    "from_nvfuser",
    "fuse",
    "quantize_activations",
    "quantize_nvfp4",
    "quantize_weights",
    "scaled_mm",
]
