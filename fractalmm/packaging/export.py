"""`export`: operators compiled ahead of time into an importable package."""

import keyword
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ..errors import ArgumentError
from ..formats.files import PathLike
from ..operators import Operator
from .compiler import check_operator
from .package import PUBLIC

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_TAKEN_MODULES = ("fractalmm", "fmm", "numpy", "ml_dtypes", "tvm", "tvm_ffi", "torch", "mpi4py", "gomp", "c", "m", "dl")
"""A package with one of these names would hide a module, a library or a symbol that it needs."""
_TAKEN_NAMES = (*PUBLIC, "get_recent_err_msg", "bool", "dict", "float", "int", "str", "tuple")
"""A package, its header and its stubs use these."""


def check_name(what: str, name: object, taken: Sequence[str] = _TAKEN_NAMES) -> None:
    """Names become identifiers in Python and in C."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        fixed = re.sub(r"[^A-Za-z0-9]+", "_", str(name)).strip("_")
        hint = f" Try {fixed!r}." if _NAME.fullmatch(fixed) else ""
        raise ArgumentError(
            f"{what} is {name!r}, but must be a letter and then up to 63 letters, digits or underscores.{hint}"
        )
    if keyword.iskeyword(name) or name in taken or name.endswith("get_workspace_size"):
        raise ArgumentError(f"{what} is {name!r}, which is already in use. Choose another.")


def export(
    operators: Mapping[str, Operator],
    path: PathLike,
    targets: Sequence[str] = ("cpu",),
    database: PathLike | None = None,
    *,
    wheel: bool = False,
    version: str = "0.1",
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Path:
    """Compiles operators into a package for Python and C, which needs neither fractalmm nor a compiler.

    Args:
        operators: Each one under the name that its function is to have.
        path: The package's folder, whose last part is its name.
        targets: "cpu" is every target of this architecture from AVX2 or NEON up, and "cuda" is sm_80 and sm_90a.
        database: A folder that `tune` has written.
        wheel: Whether to write a wheel beside the package too.
        version: The wheel's.
        progress: It is called with the number of kernels that are done, and their total.

    Returns:
        The path of the wheel if there is one, and else of the package.
    """
    given = Path(path).expanduser()
    folder = given.absolute() if given.is_symlink() else given.resolve()  # a link's own name is the one to import
    check_name("the package's name", folder.name, (*_TAKEN_MODULES, *sys.stdlib_module_names))
    if not isinstance(operators, Mapping) or not operators:
        raise ArgumentError(f"operators is {operators!r}, but must map at least one name to an operator.")
    for name, op in operators.items():
        check_name("an operator's name", name)
        check_operator(name, op)
    try:
        version = str(Version(version))
    except InvalidVersion as error:
        raise ArgumentError(f"version is {version!r}, but must be like '1.0'.") from error

    from ..targets import for_export
    from ..tuning.database import Database
    from ..tuning.lookup import schedule_anywhere
    from . import publish
    from .contents import package_files

    resolved = for_export([targets] if isinstance(targets, str) else targets)
    publish.earlier_files(folder)
    choices = [] if database is None else Database(database).choices()
    files = package_files(folder.name, operators, resolved, partial(schedule_anywhere, choices), progress)
    publish.write_folder(folder.resolve(), files)
    return publish.write_wheel(folder, files, version) if wheel else folder
