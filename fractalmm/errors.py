"""The errors that fractalmm raises."""


class ArgumentError(ValueError):
    """An argument breaks one of the operator's rules."""


class CompileError(RuntimeError):
    """The arguments are valid, but this machine could not build or load a kernel for them."""
