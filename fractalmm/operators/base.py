"""The protocol that each operator implements, and all that follows from its table of parameters."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.random import random_factors, random_operand
from ..reference import Columns, Expected
from ..runtime.arrays import as_array, common_device
from ..runtime.call import Bound, call, form_and_memory
from ..runtime.communicators.gathering import Gathering
from ..runtime.communicators.local import only_rank
from ..runtime.entry import Source
from .table import Parameter, Tensor, Whose, rows_for

Arguments = dict[str, Any]
"""By name, as `call` and `bind` take them."""


class Operator(ABC):
    """A frozen dataclass. It must give `kind`, `PARAMETERS`, `summary`, `computation` and `expected`.

    By default a call takes the table's inputs exactly as the table has them, and the samples are random arrays.
    """

    kind: ClassVar[str]
    """Its name in files."""
    PARAMETERS: ClassVar[tuple[Parameter, ...]]
    """The rows, the weight and any other inputs; then y; then any gathered arrays, which make it a collective."""
    is_tunable: ClassVar[bool] = True
    __dataclass_fields__: ClassVar[dict[str, Any]]
    k: int
    n: int

    if TYPE_CHECKING:

        @property
        def out(self) -> str:
            """The dtype of y, as a field or a property."""

    @abstractmethod
    def summary(self) -> str:
        """What it computes, in a line."""

    @abstractmethod
    def computation(self) -> Any:
        """A `Matmul` or a `Quantization`. It imports the compiler, which an export does not carry."""

    @abstractmethod
    def expected(self, arguments: list[Arguments], rank: int = 0, columns: Columns = slice(None)) -> Expected:
        """What the reference gives on one rank, from the `arguments` of each."""

    @classmethod
    def inputs(cls) -> list[str]:
        return [parameter.name for parameter in cls.PARAMETERS if parameter.role == "input"]

    @classmethod
    def is_collective(cls) -> bool:
        return any(parameter.gathers for parameter in cls.PARAMETERS)

    @property
    def rows_of_y(self) -> Whose:
        return "all" if self.is_collective() else "own"

    def whose_rows(self, parameter: Parameter) -> Whose:
        like_y = parameter.role != "input" or (parameter.has_rows_of_y and self.tensors[parameter.name].rows)
        return self.rows_of_y if like_y else "own"

    def row_shape_of_y(self, row_shape: tuple[int, ...], ranks: int, rank: int) -> tuple[int, ...]:
        return rows_for(self.rows_of_y, ranks, rank, row_shape)

    def rows_per_chunk(self, gathering: Gathering, m: int, ranks: int) -> int:
        """For a collective on `m` rows of x. With 0, nothing overlaps."""
        return gathering.rows_per_chunk(m, ranks)

    def rows_at_once(self, gathering: Gathering, m: int, ranks: int) -> int:
        """Those that a loop nest is given."""
        return m if self.rows_per_chunk(gathering, m, ranks) else m * ranks

    def travelling_bytes(self, m: int) -> int:
        """What a collective sends, roughly."""
        return sum(each.bytes_for(m) for each in self.gathered if each)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, in the table's order."""
        return {parameter.name: tensor for parameter in self.PARAMETERS if (tensor := parameter.tensor(self))}

    @cached_property
    def gathered(self) -> list[Tensor | None]:
        """One rank's share of each of the table's gathered arrays."""
        return [self.tensors.get(parameter.name) for parameter in self.PARAMETERS if parameter.gathers]

    @cached_property
    def symbols(self) -> dict[str, str]:
        """The computation's name for each tensor. An input that is gathered is a shard of what has its name there."""
        symbols = {name: name for name in self.tensors} | dict(zip(self.inputs(), "xw", strict=False))
        for each in self.PARAMETERS:
            if each.gathers and each.name in self.tensors and not symbols[each.gathers].endswith("_shard"):
                symbols[each.name], symbols[each.gathers] = symbols[each.gathers], f"{symbols[each.gathers]}_shard"
        return symbols

    @property
    def public_parameters(self) -> list[Parameter]:
        return [each for each in self.PARAMETERS if each.is_public and each.name in self.tensors]

    def docstring(self) -> str:
        lines = [self.summary(), ""]
        for each in self.public_parameters:
            is_result = each.role != "input"
            rows = {"own": "m", "all": "ranks * m", "share": "share of m"}[self.whose_rows(each)]
            lines.append(f"{each.name}{' (result)' * is_result}: {self.tensors[each.name].description(rows)}")
        return "\n".join(lines)

    def record(self) -> dict[str, Any]:
        """For a file."""
        return {"kind": self.kind, "signature": dataclasses.asdict(self)}

    def check_same(self, needed: "Operator") -> None:
        """For a kernel of this operator, given arguments that belong to `needed`."""
        if needed != self:
            names = [name for name in self.__dataclass_fields__ if getattr(needed, name) != getattr(self, name)]
            given, own = (", ".join(f"{name}={getattr(op, name)!r}" for name in names) for op in (needed, self))
            raise ArgumentError(
                f"the arguments have {given}, but the kernel was compiled for {own}. "
                f"Convert them, or compile {type(self).__name__}.like(...) of these arguments."
            )

    @cached_property
    def shared_facts(self) -> tuple[tuple[str, Any], ...]:
        """What must be the same on every rank of a collective."""
        return tuple((name, getattr(self, name)) for name in self.__dataclass_fields__ if name != "n")

    def tuned_like(self, on_gpu: bool = False) -> "Operator":
        """An operator whose tuning serves this one, if it has none of its own."""
        return self

    def tuned_as(self, on_gpu: bool) -> "Operator":
        """The operator that the tuner searches for this one."""
        return self

    @classmethod
    def bind(cls, compiled: Any, *inputs: Any, **named: Any) -> Bound:
        """The rules. They may depend on dtypes, shapes, strides and devices, but not on values.

        `compiled` is the operator whose kernel will run, if that is settled.
        """
        given, arrays = dict(zip(cls.inputs(), inputs, strict=False)) | named, dict[str, Any]()
        for name in cls.inputs():
            tensor, value = compiled.tensors.get(name), given.get(name)
            if (tensor is None) != (value is None):
                raise ArgumentError(f"{name} is {'missing' if tensor else 'given'}, but the kernel is for {compiled}.")
            m = len(next(iter(arrays.values()))) if arrays else next(iter(getattr(value, "shape", ())), 0)
            arrays[name] = tensor and _exactly(name, value, tensor, m)
        common_device(arrays)
        return Bound(compiled, (m,), list(arrays.values()))

    @classmethod
    def bind_arrays(cls, fields: Mapping[str, Any], *inputs: Any) -> Bound:
        """`bind` for PyTorch's native op: plain arrays in the table's order, and the fields that those do not show."""
        return cls.bind(cls(**{name: fields[name] for name in cls.__dataclass_fields__}), *inputs)

    @classmethod
    def call(cls, source: Source, *arguments: Any, **options: Any) -> Any:
        """What a compiled kernel does when it is called."""
        given = _signature(cls).bind(*arguments, **options).arguments
        inputs = list(map(given.get, cls.inputs()))
        forms, memory = zip(*map(form_and_memory, inputs), strict=True)
        return call(source, (", ".join(forms), *memory, given.get("out")), cls.bind, source.op, *inputs)

    def exported(self, source: Source) -> Callable[..., Any]:
        """An exported package's function. Its users may have no fractalmm, so it takes packed operands as bytes too."""
        function: Any = partial(self.call, source)
        function.__signature__ = _signature(type(self))
        return function

    def alone(self, function: Callable[..., Any], arguments: Arguments, comm: Any = None) -> Any:
        """The y of a kernel or an exported operator, as `expected` has it. A collective has one rank by default."""
        if self.is_collective():
            return self.on_rank(function, arguments, comm or only_rank())
        named, (rows, weight, *_) = dict(arguments), self.inputs()
        return function(named.pop(rows), named.pop("w" if "w" in named else weight), **named)

    def on_rank(self, function: Callable[..., Any], arguments: Arguments, comm: Any) -> Any:
        """One rank's y from a collective, on a sample of arguments."""
        return function(**arguments, comm=comm, gather_out=False)[0]

    def _random(self, with_rows: bool, m: int, rng: np.random.Generator) -> Arguments:
        return {
            name: random_operand(rng, t.dtype, (self.k, self.n), t.layout, t.transposed)
            if t.layout
            else random_factors(rng, t.dtype, t.shape_for(m), 1)
            for name, t in self.tensors.items()
            if name in self.inputs() and bool(t.rows) == with_rows
        }

    def random_weights(self, rng: np.random.Generator) -> Arguments:
        """The arguments that do not depend on m. The weight comes first."""
        return self._random(False, 0, rng)

    def random_rows(self, m: int, rng: np.random.Generator) -> Arguments:
        return self._random(True, m, rng)

    def random_arguments(self, m: int, rng: np.random.Generator) -> Arguments:
        return self.random_rows(m, rng) | self.random_weights(rng)

    def random_for_ranks(self, m: int, ranks: int, rng: np.random.Generator) -> list[Arguments]:
        return self.in_agreement([self.random_arguments(m, rng) for _ in range(ranks)])

    def in_agreement(self, each: list[Arguments]) -> list[Arguments]:
        """The ranks' samples, with rank 0's value of any argument that all must pass alike."""
        return each


@cache
def _signature(kind: type[Operator]) -> inspect.Signature:
    parameter = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=Any)
    return inspect.Signature([parameter(name) for name in (*kind.inputs(), "out")], return_annotation=Any)


def own_packed(value: Any) -> Packed | None:
    """An exported package has its own copy of the class, so it knows another's by its attributes."""
    if not hasattr(value, "transposed"):
        return None
    return Packed(value.data, value.dtype, value.shape, value.layout, value.transposed)


def _exactly(name: str, value: Any, tensor: Tensor, m: int) -> Any:
    if tensor.layout:
        wanted = tensor.dtype, (tensor.shape[0], tensor.shape[1]), tensor.layout, tensor.transposed
        packed = own_packed(value) or Packed(value, *wanted)
        if (packed.dtype, packed.shape, packed.layout, packed.transposed) != wanted:
            raise ArgumentError(f"{name} is {packed}, but must be {tensor.description('m')}. Pack it so.")
        return packed.data
    array = as_array(name, value)
    checks.dtype_name(name, array.dtype, (tensor.dtype,))
    checks.shape(name, array, (tensor.shape_for(m),), "the kernel", "Pass an array of that shape.")
    return array.swapaxes(0, 1) if tensor.transposed else array
