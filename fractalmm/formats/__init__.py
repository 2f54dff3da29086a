"""Number formats, memory layouts and quantised operands."""
