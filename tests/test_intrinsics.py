"""Each tensor intrinsic alone, against its meaning in NumPy."""

from itertools import product

import numpy as np
import pytest
from small_kernels import buffer, function, run_on_cpu, run_on_gpu
from support import FP4, thorough
from tvm import ir, s_tir, tirx

from fractalmm.codegen.cuda.memory import Memory
from fractalmm.codegen.cuda.statements import Workers
from fractalmm.codegen.lower import run_passes
from fractalmm.codegen.rewriting import with_llvm
from fractalmm.formats.table import FORMATS, FP8
from fractalmm.ir.decode import BYTES, GAINS, QUARTER, operand_storage
from fractalmm.ir.layout import PANEL, WeightLayout
from fractalmm.ir.matmul import Arithmetic, Matmul
from fractalmm.ir.tensors import index
from fractalmm.targets import CPUS
from fractalmm.targets.cpu import FMA, for_e4m3
from fractalmm.targets.cuda.fragments import WarpTile, shared_weights
from fractalmm.targets.cuda.instructions import WARP, Multiply, do
from fractalmm.targets.cuda.intrinsics import Expansion, SharedRows
from fractalmm.targets.intrinsics import block_sum_intrinsic, decode_intrinsic, dot_intrinsic, transpose_intrinsic


def encoded(values, operand):
    if operand in GAINS:
        return (values * GAINS[operand]).astype("float32")
    if operand == "int8+128":
        return (values + 128).astype("uint8")
    return values.astype(operand).view(operand_storage(operand))


def values_of(operands, operand):
    with np.errstate(invalid="ignore"):
        if operand == QUARTER:
            return 4 * operands.view("bfloat16").astype("float64")
        if operand in GAINS:
            return operands.astype("float64") / GAINS[operand]
        return operands - 128.0 if operand == "int8+128" else operands.view(operand).astype("float64")


def some_codes(rng, format, shape):
    """Every code of a narrow format, as far as there is room."""
    if format.bits > 8:
        return rng.integers(0, 1 << format.bits, shape, format.storage)
    return rng.permutation(np.resize(rng.permutation(1 << format.bits), shape).ravel()).reshape(shape).astype("uint8")


def stored(codes, format):
    return codes[..., ::2] | codes[..., 1::2] << 4 if format.bits == 4 else codes


def applied(name, *arrays, wrappers=""):
    """A case for `run_on_cpu`: the intrinsic on the corner of each array."""
    implementation = s_tir.TensorIntrin.get(name).impl
    params, matches = [], []
    for operand, array in zip(implementation.params, arrays, strict=True):
        params.append(buffer("array", array.shape, str(operand.dtype), operand.scope()))
        corner = tirx.BufferRegion(params[-1], [ir.Range(index(0), size) for size in operand.shape])
        matches.append(s_tir.MatchBufferRegion(operand, corner))
    block = s_tir.SBlock([], [], [], "call", implementation.body.block.body, match_buffers=matches)
    func = function(params, s_tir.SBlockRealize([], True, block))
    func = func.with_body(with_llvm(wrappers, func.body)) if wrappers else func
    return run_passes(func, s_tir.transform.LowerMatchBuffer(), s_tir.transform.LowerOpaqueBlock()), arrays


MATRIX_TARGETS = ("x86-64-v4-amx", "aarch64-i8mm")
VECTOR_TARGETS = [name for name in CPUS if name not in MATRIX_TARGETS]


@pytest.mark.parametrize("target", VECTOR_TARGETS)
def test_dot(target):
    rng, cases, expected = np.random.default_rng(0), [], {}
    for dot in (*CPUS[target].dots, FMA, for_e4m3(FMA)):
        arithmetic = dot.arithmetic
        total, a, b = (rng.integers(-128, 128, shape) for shape in (PANEL, arithmetic.depth, (PANEL, arithmetic.depth)))
        a[0] = b[0] = -128  # a 16-bit sum of these would saturate
        operands = encoded(a, arithmetic.a), encoded(b.ravel(), arithmetic.b)
        cases.append(
            applied(dot_intrinsic(dot), total.astype(arithmetic.accumulator), *operands, wrappers=dot.wrappers)
        )
        # The instruction leaves the 128 in, and the definition takes it off again.
        expected[dot.name] = total + (b + 128 * (arithmetic.b == "int8+128")) @ a
    for (name, sums), (found, _, _) in zip(expected.items(), run_on_cpu(cases, target), strict=True):
        np.testing.assert_array_equal(found, sums, name)


@pytest.mark.parametrize("target", [name for name in VECTOR_TARGETS if CPUS[name].rounding_dots])
def test_dots_for_rounded_rows(target):
    rng, cases, expected = np.random.default_rng(0), [], []
    for dot, name in product(CPUS[target].rounding_dots, ("int4", FP4)):
        if not dot.exact_for(FORMATS[name]):
            continue
        arithmetic, (gain, bias) = dot.arithmetic, BYTES.get(dot.arithmetic.b, (1, 0))
        a, total = rng.integers(-127, 128, arithmetic.depth), rng.integers(-99, 99, (PANEL, arithmetic.ways))
        b = (rng.choice(FORMATS[name].values, (PANEL, arithmetic.depth)) * gain + bias).astype(int)
        operands = a.astype(operand_storage(arithmetic.a)), b.ravel().astype(operand_storage(arithmetic.b))
        sums = total.ravel().astype(arithmetic.accumulator)
        cases.append(applied(dot_intrinsic(dot), sums, *operands, wrappers=dot.wrappers))
        expected.append((total + (b * a).reshape(PANEL, arithmetic.ways, -1).sum(-1)).ravel())
        if dot.widen:
            sums, biases = (rng.integers(-(1 << 15), 1 << 15, size, "int16") for size in (2 * PANEL, 2))
            cases.append(applied(block_sum_intrinsic(dot), np.ones(PANEL, "int32"), sums, biases))
            expected.append((sums.reshape(PANEL, 2) + biases).sum(-1, "int32"))  # the first sum wraps around
    assert cases
    for sums, (found, _, _) in zip(expected, run_on_cpu(cases, target), strict=True):
        np.testing.assert_array_equal(found, sums)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_transpose(target):
    rng, cases = np.random.default_rng(0), []
    for name, gap in product(("int4", "int8", "bfloat16"), (1, 3)):
        layout = WeightLayout(FORMATS[name], 64, 64, transposed=True)
        units, storage = layout.step // layout.format.per_unit, layout.format.storage
        w = rng.integers(0, 1 << 8 * np.dtype(storage).itemsize, (PANEL, gap * units), storage)
        result = np.zeros((layout.step // layout.side_by_side, layout.panel_units), storage)
        cases.append(applied(transpose_intrinsic(CPUS[target], layout, gap * units), result, w))
    for found, w in run_on_cpu(cases, target):
        np.testing.assert_array_equal(found.view("uint32"), w.view("uint32")[:, : len(found)].T)


PAIRS = [
    *(("bfloat16", weight) for weight in ("int4", FP4, "int8", FP8[0])),
    *(("float16", weight) for weight in ("int4", FP4, "int8", *FP8)),
    *((name, name) for name in ("int4", "int8", "hifloat8", "bfloat16", "float16")),
]
"""The formats of A and B."""
QUICK_PAIRS = {
    "x86-64-v3": [
        ("float16", "int4"),
        ("float16", FP4),
        ("float16", FP8[0]),
        ("int8", "int8"),
        ("hifloat8", "hifloat8"),
    ],
    "x86-64-v4-bf16": [("bfloat16", "int4"), ("float16", "int4"), ("bfloat16", FP8[0]), ("int4", "int4")],
    "aarch64-dotprod": [("float16", FP4), ("int4", "int4"), ("int8", "int8")],
    "aarch64-i8mm": [("bfloat16", "int4"), ("bfloat16", "bfloat16"), ("int4", "int4")],
}


@pytest.mark.parametrize(
    ("target", "pairs"), [*QUICK_PAIRS.items(), *(thorough(target, PAIRS) for target in CPUS)], ids=str
)
def test_decode(target, pairs):
    rng, cpu, cases, expected = np.random.default_rng(0), CPUS[target], [], []
    # Lines that touch are loaded together, and others one by one.
    for (a, b), (transposed, gap) in product(pairs, [(False, 1), (False, 2), (True, 2)]):
        layout = WeightLayout(format := FORMATS[b], 512, 64, transposed=transposed)
        arithmetic = cpu.dot_for(Matmul(FORMATS[a], layout, FORMATS["float32"])).arithmetic
        layout = arithmetic.reading(layout)
        name = decode_intrinsic(cpu, layout, arithmetic, gap * layout.panel_units)

        def interleaved(matrix, count):
            return matrix.reshape(-1, count, PANEL).transpose(0, 2, 1).reshape(-1, PANEL * count)

        codes = some_codes(rng, format, (layout.part, PANEL))
        w = stored(interleaved(codes, layout.side_by_side), format)
        with np.errstate(invalid="ignore"):
            values = interleaved(format.decode(codes)[layout.depth_at(np.arange(layout.part))], arithmetic.depth)
        cases.append(applied(name, np.ones(values.shape, operand_storage(arithmetic.b)), np.hstack([w, ~w][:gap])))
        expected.append((name, arithmetic.b, values))
    for (name, operand, values), (found, _) in zip(expected, run_on_cpu(cases, target), strict=True):
        np.testing.assert_array_equal(values_of(found, operand), values, name)


class Warps:
    """One block, whose warps all do the same. Its shared memory starts as given."""

    def __init__(self, tile, warps=1):
        self.tile, self.threads, self.thread = tile, warps * WARP, tirx.Var("thread", "int32")
        self.memory, step = Memory(tirx.Evaluate(0)), tile.multiply.step
        self.weights = shared_weights(tile, 32, max(tile.columns, 32))
        self.rows = SharedRows(tile.rows, step * tile.multiply.operand_bytes, swizzled=warps > 1)
        self.dot = self.memory.allocate("dot", tile.rows * tile.panels // 2, tile.multiply.arithmetic.accumulator)
        self.b, *others = (self.memory.allocate("b", n, "uint32") for n in (4 * tile.panels, self.weights.words, 4))
        self.expansion = Expansion(
            self.weights,
            self.rows,
            1,
            self.thread % WARP,
            self.dot,
            self.b,
            *others,
            lambda word, own: word,
            0,
            True,
            step,
        )

    def fragments(self, matrix):
        """Each lane's registers of a (k, column) matrix, as the PTX manual lays out an instruction's first operand."""
        tile = self.tile
        lane, panel, half, side, field = np.ogrid[:WARP, : tile.panels, :2, :2, : tile.per_word]
        depth = half * tile.multiply.step // 2 + lane % 4 * tile.per_word + field
        return matrix[depth, tile.column(tile.group(lane), 2 * panel + side)].reshape(WARP, -1)

    def run(self, body, shared, **registers):
        """It loads each lane's registers from its row of an array, and gives what they then hold."""
        loads, stores, arrays = [], [], {"shared": shared}
        for name, values in registers.items():
            own, arrays[name] = getattr(self, name), np.tile(values, (self.threads // WARP, 1))
            array = buffer(name, (self.threads, int(own.shape[0])), str(own.dtype))
            for number in range(int(own.shape[0])):
                loads.append(tirx.BufferStore(own, array[self.thread, number], [number]))
                stores.append(tirx.BufferStore(array, own[number], [self.thread, number]))
        source = buffer("shared", shared.shape, "uint8")
        fill = Workers(self.thread, self.threads).distribute(
            len(shared), lambda at: do("fmm_store<uint8_t>", self.memory.shared() + at, source[at])
        )
        program = tirx.SeqStmt([fill, do("__syncthreads"), *loads, *body, *stores])
        run_on_gpu(self.memory, self.thread, self.threads, program, arrays, (), [self.tile.multiply], len(shared))
        return arrays


def warp_tile(weight, operand, panels, nz=True, transposed=False, warpgroup=False):
    arithmetic = Arithmetic(operand.removesuffix("/4"), operand, "int32" if operand == "int8" else "float32", 1)
    multiply = Multiply(arithmetic, 24 * warpgroup, converts_fp8=panels != 4)
    return WarpTile(WeightLayout(FORMATS[weight], 64, 64, nz, transposed), multiply, 24, panels)


GPU_DECODES = [
    ("int4", QUARTER, 1, True, False),  # by ldmatrix and a shuffle
    ("int8", "int8", 2, True, False),  # by ldmatrix alone
    ("int4", "int8", 2, False, False),
    (FP8[0], "float16", 2, True, True),
]
MORE_GPU_DECODES = [
    *product(("int4", "int8", FP4, *FP8), ("float16", "bfloat16"), [2], [True], (False, True)),
    *product([FP8[0]], ("float16", "bfloat16", FP8[0]), (1, 4), (False, True), [False]),
    *product(["int4"], [QUARTER], (2, 4), [True], [False]),
]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("case", [*GPU_DECODES, *map(thorough, MORE_GPU_DECODES)], ids=str)
def test_cuda_decode(case):
    warps = Warps(tile := warp_tile(*case))
    format, shape = tile.layout.format, (tile.multiply.step, tile.columns)
    codes = some_codes(np.random.default_rng(0), format, shape)
    depth, column = np.indices(shape)
    shared = np.zeros(warps.weights.runs * warps.weights.pitch, "uint8")
    shifts = tile.layout.orient(depth, column)[1] % format.per_unit * 4
    np.bitwise_or.at(shared, warps.weights.offset(depth, column), codes << shifts.astype("uint8"))

    zero, left = tirx.const(0), shape[0] - 3
    decode = warps.expansion.decode(warps.memory.shared(), zero, zero, tirx.const(left))
    found = warps.run([*decode.fetch, *decode.convert], shared, b=np.ones((WARP, 4 * tile.panels), "uint32"))["b"]
    expected = np.where(depth < left, format.decode(codes), 0)
    np.testing.assert_array_equal(values_of(found, tile.multiply.arithmetic.b), warps.fragments(expected))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("operand", "warpgroup"),
    [
        ("float16", False),
        ("int8", True),
        *(thorough(*case) for case in [("bfloat16", False), ("int8", False), ("bfloat16", True), (FP8[0], True)]),
    ],
)
def test_cuda_multiply(operand, warpgroup):
    warps = Warps(tile := warp_tile("int8", operand, 2, warpgroup=warpgroup), 4 if warpgroup else 1)
    rng, step, rows = np.random.default_rng(0), tile.multiply.step, warps.rows
    a, b, start = (rng.integers(-8, 8, s) for s in ((tile.rows, step), (step, tile.columns), (tile.rows, tile.columns)))
    shared, places = np.zeros(rows.bytes, "uint8"), rows.offset(*np.indices((rows.rows, rows.size)))
    swizzle = (places >> 7) % (rows.span // 16) << 4 if warpgroup else 0
    shared[places ^ swizzle] = encoded(a, operand).view("uint8")

    def sums(matrix):
        lane, panel, eight, side, row = np.ogrid[:WARP, : tile.panels, : tile.rows // 8, :2, :2]
        return matrix[8 * eight + lane % 4 * 2 + row, tile.column(lane // 4, 2 * panel + side)].reshape(WARP, -1)

    body = [
        warps.expansion.multiply(warps.memory.shared(), *[tirx.const(0)] * 2),
        *[do("fmm_wgmma_commit"), do("fmm_wgmma_wait<0>")] * warpgroup,
    ]
    weights = np.ascontiguousarray(warps.fragments(encoded(b, operand))).view("uint32")
    found = warps.run(body, shared, b=weights, dot=sums(start).astype(str(warps.dot.dtype), order="C"))["dot"]
    np.testing.assert_array_equal(found, np.tile(sums(start + a @ b), (warps.threads // WARP, 1)))
