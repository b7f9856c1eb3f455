"""Kernels on wgmma, for sm_90a, and the cost model that chooses among them."""
