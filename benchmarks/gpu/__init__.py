"""A folder that checks and times the CUDA kernels on a machine that has a GPU, and no compiler of ours."""
