"""The cache of compiled kernels, and exported packages: making them, opening them, and taking kernels from them."""
