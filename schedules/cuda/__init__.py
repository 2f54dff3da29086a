"""The schedules for NVIDIA GPUs."""
