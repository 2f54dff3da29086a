"""Tensorized schedules, their settings and their defaults."""

from .. import ir  # noqa: F401  (it must be the first to import TVM)
