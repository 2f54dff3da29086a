"""Loads compiled kernels and calls them. It needs no compiler."""
