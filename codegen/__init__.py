"""Passes, building and caching."""
