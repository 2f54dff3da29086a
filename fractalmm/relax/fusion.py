"""Finds the matmuls by constants, and how much of what follows each can go into its kernel."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

import numpy as np
from tvm import relax

from ..errors import ArgumentError
from ..formats.formula import MOST_OPERANDS, parse
from ..formats.table import FLOATS
from ..operators.epilogue import HALF_MULTIPLE
from .elementwise import formula
from .graph import Expr, Graph, Var, dtype_of, operation, same_rows, shape_of, width_of


@dataclass(eq=False)
class Fusion:
    """One call of a kernel, which takes the place of `members`. The last of those is its result."""

    matmuls: list[Var]
    biases: list[np.ndarray | None]
    members: list[Var]
    parts: int = 1
    epilogue: str | None = None
    operands: dict[Expr, str] = field(default_factory=dict)
    """With each one's kind and dtype."""
    gather: Var | None = None
    """The allgather that makes its x, if the kernel does that too."""


def obstacle(graph: Graph, matmul: Var) -> str | None:
    """Why it must stay as it is, or None."""
    x, weight = graph.values[matmul].args
    if (dense := graph.constant(weight)) is None:
        return "its weight is not a constant" if graph.constant(x) is None else "its constant is on the left"
    if dense.ndim != 2:
        return "its weight is not one matrix"
    for what, value in (("x", x), ("weight", weight), ("result", matmul)):
        if dtype_of(value) not in FLOATS:
            return f"its {what} is {dtype_of(value) or 'of no known dtype'}"
    if shape_of(matmul) is None:
        return "its shape is not known"
    return None if dense.size else "it has no values"


def fusions(graph: Graph, matmuls: Set[Var]) -> Iterator[Fusion]:
    """Each of `matmuls` is in one of these, and no two share a member."""
    taken: set[Var] = set()
    for block in graph.blocks:
        for position, matmul in enumerate(block):
            if matmul in matmuls and matmul not in taken:
                free = [var for var in block[position:] if var not in taken]
                twins = (other for other in free[1:] if other in matmuls and _can_pair(graph, matmul, other))
                pairs = (_Search(graph, free, [matmul, twin]).largest() for twin in twins)
                fusion = next(filter(None, pairs), None) or _Search(graph, free, [matmul]).largest()
                assert fusion
                taken.update(fusion.members)
                yield fusion


def gather_before(graph: Graph, fusion: Fusion) -> Var | None:
    x = graph.origin(graph.values[fusion.matmuls[0]].args[0])
    return x if operation(graph.values.get(x)) == "ccl.allgather" else None


def obstacle_to_gathering(graph: Graph, fusion: Fusion, gather: Var) -> str | None:
    """The kernel gives the gathered rows only when it ends, so nothing may need them sooner."""
    if not graph.values[gather].attrs.in_group or len(shape_of(gather) or ()) < 2:
        return "it is across groups of workers, or of a vector"
    block = next(block for block in graph.blocks if fusion.members[-1] in block)
    later = set(block[block.index(fusion.members[-1]) + 1 :])

    def feeds_only_it(user: Var | None) -> bool:
        is_a_view = user is not None and graph.viewed(user) is not None and bool(graph.users[user])
        return user in fusion.matmuls or (is_a_view and all(map(feeds_only_it, graph.users[user])))

    can_wait = all(user is None or user in later or feeds_only_it(user) for user in graph.users[gather])
    return None if gather in block and can_wait else "its result is needed before the matmul's"


def _can_pair(graph: Graph, first: Var, second: Var) -> bool:
    x, other = (graph.origin(graph.values[matmul].args[0]) for matmul in (first, second))
    width = width_of(first)
    return x.same_as(other) and width == width_of(second) and width is not None and width % HALF_MULTIPLE == 0


@dataclass(frozen=True)
class _Step:
    """A value that an epilogue can compute. Its inputs are other steps' variables, numbers and operands."""

    template: str
    inputs: tuple[Expr, ...]


class _Search:
    """Follows one matmul, or a pair, through the variables in `free`."""

    def __init__(self, graph: Graph, free: list[Var], matmuls: list[Var]) -> None:
        self._graph, self._free, self._matmuls = graph, set(free), matmuls
        self._steps: dict[Var, _Step] = {}
        self._biases = [self._start(matmul, f"t{part}") for part, matmul in enumerate(matmuls)]
        self._order: list[Var] = []
        reached: set[Var | None] = set()
        for var in free:
            if var in reached and var not in self._steps and (step := self._step(var)):
                self._steps[var] = step
            if var in self._steps:
                self._order.append(var)
                reached |= graph.users[var]

    def largest(self) -> Fusion | None:
        """For a pair, None unless the two meet."""
        results = (var for var in reversed(self._order) if dtype_of(var) in FLOATS)
        return next(filter(None, map(self._ending_at, results)), None)

    def _start(self, matmul: Var, total: str) -> np.ndarray | None:
        """Takes the views and the bias after a matmul, and any cut into halves. It gives that bias."""
        graph, last, bias = self._graph, matmul, None
        self._steps[matmul] = _Step(total, ())
        while len(graph.users[last]) == 1 and graph.users[last] <= self._free:
            (user,) = graph.users[last]
            if graph.viewed(user) is None and (bias is not None or (bias := self._bias(user, last)) is None):
                break
            self._steps[user], last = _Step(total, (last,)), user
        if len(self._matmuls) == 1:
            self._cut(last)
        return bias

    def _bias(self, var: Var, total: Var) -> np.ndarray | None:
        value = self._graph.values[var]
        others = [each for each in value.args if not each.same_as(total)] if operation(value) == "add" else []
        if len(others) != 1 or width_of(var) != width_of(total) or _kind(others[0], var) != "column":
            return None
        bias = self._graph.constant(others[0])
        return None if bias is None else bias.astype(np.float32).reshape(-1)

    def _cut(self, whole: Var) -> None:
        """If all that is done with `whole` is to take its halves, they are the two totals."""
        graph, width = self._graph, width_of(whole) or 0
        users = graph.users[whole]
        if width % (2 * HALF_MULTIPLE) or not users <= self._free:
            return
        splits = {user for user in users if operation(graph.values[user]) == "split"}
        pieces = {piece for user in users for piece in (graph.users[user] if user in splits else [user])}
        parts = {piece: _half(graph, piece, whole) for piece in pieces if piece in self._free}
        if len(parts) == len(pieces) and set(parts.values()) == {0, 1}:
            self._steps |= {split: _Step("t0", (whole,)) for split in splits}
            for piece, part in parts.items():
                self._steps[piece] = _Step(f"t{part}", tuple(relax.analysis.free_vars(graph.values[piece])))

    def _number(self, value: Expr) -> float | None:
        array = self._graph.constant(value) if _is_single(shape_of(value)) and dtype_of(value) in FLOATS else None
        return None if array is None else float(array.item())

    def _step(self, var: Var) -> _Step | None:
        graph, value = self._graph, self._graph.values[var]
        viewed = graph.viewed(var)
        if not (found := formula(value, self._number) if viewed is None else ("{0}", [viewed])):
            return None
        template, inputs = found
        for each in inputs:
            if each in self._steps:  # a total cannot be broadcast
                fits = width_of(each) == width_of(var) and (viewed is not None or same_rows(each, var))
            else:
                fits = dtype_of(each) in FLOATS and _kind(each, var) is not None
            if not fits:
                return None
        return _Step(template, tuple(inputs)) if any(each in self._steps for each in inputs) else None

    def _ending_at(self, result: Var) -> Fusion | None:
        """None if a value on the way to `result` is needed elsewhere, or if no kernel can compute it."""
        needed = {result}
        for var in reversed(self._order):
            if var in needed:
                needed.update(each for each in self._steps[var].inputs if each in self._steps)
        if not needed >= set(self._matmuls) or not all(self._graph.users[var] <= needed for var in needed - {result}):
            return None
        members = [var for var in self._order if var in needed]
        fusion = Fusion(self._matmuls, self._biases, members)
        names: dict[Var, str] = {}
        lines: dict[str, str] = {}
        for var in members:
            step = self._steps[var]
            text = step.template.format(*(names.get(each) or self._input(fusion, each, var) for each in step.inputs))
            names[var] = text if text.isidentifier() else lines.setdefault(text, f"v{len(lines)}")
        fusion.parts = 1 + ("t1" in names.values())
        if lines:
            *earlier, last = lines
            fusion.epilogue = "; ".join([*(f"{lines[text]} = {text}" for text in earlier), last])
        return fusion if _fits_a_kernel(fusion) else None

    def _input(self, fusion: Fusion, value: Expr, user: Var) -> str:
        if (number := self._number(value)) is not None:
            return str(number)
        fusion.operands.setdefault(value, f"{_kind(value, user)} {dtype_of(value)}")
        return f"a{[each.same_as(value) for each in fusion.operands].index(True)}"


def _fits_a_kernel(fusion: Fusion) -> bool:
    try:
        parse(fusion.epilogue or "t0")
    except ArgumentError:  # it is too long
        return False
    return len(fusion.operands) <= MOST_OPERANDS


def _is_single(shape: list[Expr] | None) -> bool:
    return shape is not None and all(isinstance(side, int) and side == 1 for side in shape)


def _kind(operand: Expr, result: Var) -> str | None:
    """How it is broadcast, if that is a way that kernels have."""
    if (shape := shape_of(operand)) is None or width_of(result) is None:
        return None
    is_narrow = _is_single(shape[-1:])
    if not is_narrow and width_of(operand) != width_of(result):
        return None
    if _is_single(shape[:-1]):
        return "scalar" if is_narrow else "column"
    return ("row" if is_narrow else "element") if same_rows(operand, result) else None


def _half(graph: Graph, piece: Var, whole: Var) -> int | None:
    """0 if `piece` is the first half of the columns of `whole`, and 1 if it is the second."""
    value, width = graph.values[piece], width_of(whole)
    if width is None or width_of(piece) != width // 2 or not same_rows(piece, whole):
        return None
    if isinstance(value, relax.TupleGetItem):
        return int(value.index) if len(value.tuple_value.ty.fields) == 2 else None
    if operation(value) != "strided_slice":
        return None
    bounds = [[getattr(each, "value", None) for each in getattr(part, "fields", ())] for part in value.args[1:]]
    match bounds:
        case [[int()], [int(begin)], [int()]] | [[int()], [int(begin)], [int()], [1]]:
            return {0: 0, width // 2: 1, -width // 2: 1, -width: 0}.get(begin)
    return None
