"""matweld compiles a matmul and the operations around it into one GPU kernel that a person can read."""

from matweld import analysis
from matweld.backend.report import BackendReport, backend_report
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
from matweld.ops.values import Value
from matweld.program import Program
from matweld.scheduler.params import MatmulParams
from matweld.tracing.fused import Fused, fuse
from matweld.version import __version__

__all__ = [
    "BackendReport",
    "BankConflictWarning",
    "CudaError",
    "DataType",
    "DefinitionError",
    "Fused",
    "FusionDefinition",
    "InputError",
    "Kernel",
    "MatmulParams",
    "MatweldError",
    "Program",
    "ScheduleError",
    "SimulationError",
    "Value",
    "__version__",
    "analysis",
    "backend_report",
    "from_nvfuser",
    "fuse",
    "quantize_activations",
    "quantize_nvfp4",
    "quantize_weights",
    "scaled_mm",
]
