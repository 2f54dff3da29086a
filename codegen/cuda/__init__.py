"""Passes, the driver and the toolchain for NVIDIA GPUs."""
