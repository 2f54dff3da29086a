"""Tensorized schedules, their settings and their defaults."""
