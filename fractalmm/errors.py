"""The errors that fractalmm raises."""


class ArgumentError(ValueError):
    """An argument breaks one of the operator's rules."""


class FormatError(ArgumentError):
    """A weight file or an exported package is damaged, of another kind, or from a later release."""


class UnsupportedDevice(ArgumentError):
    """An array is neither on the CPU, nor PyTorch's or CuPy's on an NVIDIA GPU."""


class CompileError(RuntimeError):
    """The arguments are valid, but this machine could not build or load a kernel for them."""


class DeviceError(RuntimeError):
    """A GPU's driver reported a failure, or a kernel did not give the known answers there."""


class CollectiveError(RuntimeError):
    """A collective did not complete: a rank was lost, stalled, or could not take part."""


class MismatchError(ArgumentError, CollectiveError):
    """The ranks' arguments disagree, or another rank's are bad. The communicator can still be used."""


class TuningWarning(UserWarning):
    """Part of a tuning database was skipped."""
