"""Runs compiled kernels on NVIDIA GPUs. It needs only the driver."""
