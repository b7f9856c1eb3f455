"""Kernels on tcgen05, with accumulators in tensor memory, for sm_100a."""
