"""Kernels on mma.sync: fed by cp.async for sm_80 to sm_89, and by TMA for sm_120a."""
