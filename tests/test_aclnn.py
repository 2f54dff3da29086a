import re
import types
from dataclasses import replace

import emulation
import numpy as np
import pytest
import torch
from support import BF16, bits, constant_weight, fenced

import fractalmm as fm
from fractalmm import aclnn
from fractalmm.formats.packing import storage_shape
from fractalmm.formats.table import FORMATS
from fractalmm.operators.scaled import MODES
from fractalmm.runtime.communicators.local import only_rank

INVALID, NULL = aclnn.ACLNN_ERR_PARAM_INVALID, aclnn.ACLNN_ERR_PARAM_NULLPTR
plan_weight_quant = aclnn.weight_quant_batch_matmul_nz_get_workspace_size
plan_all_gather = aclnn.all_gather_matmul_v2_get_workspace_size
WEIGHT_QUANT = dict.fromkeys(("antiquant_offset", "quant_scale", "quant_offset", "bias")) | {"antiquant_group_size": 0}
ALL_GATHER = dict.fromkeys(("bias", "x1_scale", "x2_scale", "quant_scale", "gather_out", "amax_out"))
ALL_GATHER |= dict.fromkeys(("block_size", "gather_index", "comm_turn", "group_size"), 0)
ALL_GATHER |= {"stream_mode": 1, "comm_mode": "ccu"}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(
        aclnn.IN_USE, "entry", lambda op, device: types.SimpleNamespace(op=op, workspace_size=lambda rows: 0)
    )


def described(shape, dtype, transposed, format, carrier=None):
    """Untouched zeros take no memory."""
    if len(shape) == 2 and (format != "ND" or dtype in ("int4", "float4_e2m1fn", "hifloat8")):
        layout = "nd" if format == "ND" else "nz"
        data = np.zeros(storage_shape(FORMATS[dtype], shape, layout, transposed), FORMATS[dtype].storage)
        return fm.Packed(data.view(carrier or data.dtype), dtype, shape, layout, transposed)
    if transposed and len(shape) > 1:
        return np.zeros([shape[1], shape[0], *shape[2:]], dtype).swapaxes(0, 1)
    return np.zeros(shape, dtype)


def test_the_vendors_cases(shared_cases, no_compiler):
    def snake(name):
        return re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name)

    cases, wrong = shared_cases("vendor_cases.json")["cases"], {}
    for case in cases:
        given = {snake(name): described(**tensor) for name, tensor in case["tensors"].items()}
        given |= {snake(name): value for name, value in case["attrs"].items()}
        if "x" in given:
            status = plan_weight_quant(**WEIGHT_QUANT | given)[0]
        else:
            group = types.SimpleNamespace(rank=0, size=given.pop("world_size"))
            status = plan_all_gather(**ALL_GATHER | given, group=group)[0]
        if status != {"ok": 0, "reject": INVALID}[case["expect"]]:
            wrong[case["id"]] = status and aclnn.get_recent_err_msg()
    assert len(cases) > 100 and wrong == {}


def run(second_phase, planned):
    status, size, executor = planned
    assert status == 0, aclnn.get_recent_err_msg()
    workspace = fenced(np.full(size, 0xA5, np.uint8))
    assert second_phase(workspace, size, executor, None) == 0, aclnn.get_recent_err_msg()
    assert (workspace != 0xA5).any()


@pytest.mark.parametrize(
    "op",
    [
        fm.WeightQuantMatmul(70, 33, "float16", "int8", per_tensor=True, quant_scale="uint64"),
        fm.WeightQuantMatmul(70, 33, "bfloat16", "int8", offset=True, bias="float32", transposed=True),
        fm.WeightQuantMatmul(70, 33, "float16", "int4", 32, quant_scale=True, quant_offset=True),
        fm.WeightQuantMatmul(70, 33, "bfloat16", "mxfp4", bias=True),
    ],
    ids=["per_tensor", "per_channel", "per_group", "mx"],
)
def test_weight_quant_runs_on_what_its_inputs_hold_in_phase_2(op):
    given = op.random_arguments(5, np.random.default_rng(0))
    x, w, y = np.zeros((op.k, 5), op.x).T, given["w"], np.zeros((5, op.n), op.out)
    optional = given["quant_scale"], given["quant_offset"], given["bias"]
    planned = plan_weight_quant(x, w.packed, w.scale, w.offset, *optional, op.group_size, y)
    x[...] = given["x"]
    run(aclnn.weight_quant_batch_matmul_nz, planned)
    op.expected([given]).check(y)


@pytest.mark.parametrize("mode", MODES)
def test_all_gather_runs(mode):
    op, rng = fm.AllGatherMatmul(70, 33, MODES[mode][-1], mode=mode, bias=True), np.random.default_rng(0)
    each = [op.random_arguments(3, rng) for _ in range(2)]
    sizes = {"per_block": 549764202624, "mx": 32}.get(mode, 0)

    def on_rank(comm):
        y = np.zeros((6, 66), op.out)[:, ::2] if comm.rank else np.zeros((6, 33), op.out)
        gathered = described((6, 70), op.x1, False, "ND")
        given = each[comm.rank] | {"group": comm, "output": y, "gather_out": gathered, "group_size": sizes}
        run(aclnn.all_gather_matmul_v2, plan_all_gather(**ALL_GATHER | given))
        replace(op, local_scale=True).expected(each, comm.rank).check(y)
        stored = gathered.data if isinstance(gathered, fm.Packed) else bits(gathered)
        assert np.array_equal(stored, np.concatenate([own["x1"].data for own in each]))

    fm.run_local(2, on_rank)


def weight_quant_call(**changes):
    w = constant_weight("int4", 64, 16)
    given = {"x": np.ones((2, 64), np.float16), "weight": w.packed, "antiquant_scale": w.scale}
    return WEIGHT_QUANT | given | {"y": np.zeros((2, 16), np.float16)} | changes


def all_gather_call(**changes):
    given = {"x1": np.ones((2, 64), np.int8), "x2": np.ones((64, 16), np.int8), "x2_scale": np.ones(16, np.float32)}
    return ALL_GATHER | given | {"group": only_rank(), "output": np.zeros((2, 16), BF16)} | changes


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        *((weight_quant_call(**{name: None}), NULL, name) for name in ("x", "weight", "antiquant_scale")),
        (weight_quant_call(y=None, antiquant_group_size=5), NULL, "y is None"),
        (weight_quant_call(x=np.ones((2, 64), np.float32)), INVALID, "x is float32"),
        (weight_quant_call(x=np.ones((1, 2, 64), np.float16)), INVALID, "two axes"),
        (weight_quant_call(weight=np.ones((64, 16), np.int8)), INVALID, "must be a Packed"),
        (weight_quant_call(antiquant_scale=np.ones(16, np.float32)), INVALID, "antiquant_scale is float32"),
        (weight_quant_call(antiquant_group_size=None), INVALID, "antiquant_group_size"),
        (weight_quant_call(x=torch.empty(2, 64, device="meta")), 361001, "x is on meta"),
        (weight_quant_call(bias=np.ones(0, np.float16)), 0, ""),
        *((all_gather_call(**{name: None}), NULL, name) for name in ("x1", "x2", "output")),
        (all_gather_call(x2_scale=None), INVALID, "x2_scale is missing"),
        (all_gather_call(x2_scale=np.ones(16, np.float16)), INVALID, "x2_scale is float16"),
        (all_gather_call(x2_scale=np.ones((1, 16), np.int64), x1_scale=np.ones(2, np.float32)), 0, ""),
        (all_gather_call(bias=np.ones((1, 16), np.float32)), INVALID, "bias has shape"),
        (all_gather_call(quant_scale=np.ones(1, np.float32)), INVALID, "quant_scale is reserved"),
        (all_gather_call(gather_index=1), INVALID, "gather_index is 1"),
        (all_gather_call(stream_mode=0), INVALID, "stream_mode is 0"),
        (all_gather_call(group_size=1 << 48), INVALID, "group_size is"),
        (all_gather_call(group="hccl_world_group"), INVALID, "group is"),
        (all_gather_call(gather_out=np.ones(0, np.float32)), 0, ""),
    ],
)
def test_rules_that_the_vendors_cases_leave_out(no_compiler, given, status, message):
    found, _, executor = (plan_weight_quant if "x" in given else plan_all_gather)(**given)
    assert (found, executor is None) == (status, status != 0) and message in aclnn.get_recent_err_msg()


def test_an_executor_runs_once_and_only_with_its_workspace():
    _, size, executor = plan_weight_quant(**(given := weight_quant_call()))
    second, workspace = aclnn.weight_quant_batch_matmul_nz, bytearray(size)
    assert second(workspace, size, None, None) == second(None, size, executor, None) == NULL
    assert second(workspace, size - 1, executor, None) == second(workspace[1:], size, executor, None) == INVALID
    assert aclnn.all_gather_matmul_v2(workspace, size, executor, None) == INVALID and not given["y"].any()
    assert second(workspace, size, executor, None) == 0 and (given["y"] == 64).all()
    assert second(workspace, size, executor, None) == INVALID and "has run already" in aclnn.get_recent_err_msg()
    _, size, executor = plan_weight_quant(**weight_quant_call(x=given["x"][:0], y=given["y"][:0]))
    assert size == 0 and second(None, 0, executor, None) == 0


def test_failures_to_build_and_to_communicate(monkeypatch):
    def on_rank(comm):
        _, size, executor = plan_all_gather(**all_gather_call(group=comm, output=np.zeros((4, 16), BF16)))
        return comm.rank or aclnn.all_gather_matmul_v2(bytearray(size), size, executor, None)

    assert fm.run_local(2, on_rank)[0] == aclnn.ACLNN_ERR_RUNTIME_ERROR
    monkeypatch.setenv("CC", "no-such-compiler")
    given = weight_quant_call(bias=np.ones(16, np.float32), y=np.zeros((2, 16), np.int8), quant_scale=np.ones(1, "f"))
    assert plan_weight_quant(**given)[0] == aclnn.ACLNN_ERR_INNER_TILING_ERROR


def test_on_a_gpu(gpu):
    gpu(80)  # where the parts of k go through the workspace
    w, x, y = (
        constant_weight("int4", 512, 16).to("cuda"),
        torch.ones(2, 512).half().cuda(),
        torch.ones(2, 16).half().cuda(),
    )
    _, size, executor = plan_weight_quant(x, w.packed, w.scale, None, None, None, None, 0, y)
    workspace, stream = torch.full((size,), 0xA5, dtype=torch.uint8).cuda(), torch.cuda.Stream()
    assert aclnn.weight_quant_batch_matmul_nz(workspace, size, executor, stream) == 0
    assert (y == 512).all() and (workspace != 0xA5).any() and emulation.count("last_stream") == stream.cuda_stream

    _, size, executor = plan_weight_quant(x, w.packed, w.scale, None, None, None, None, 0, y)
    another_librarys = types.SimpleNamespace(ptr=0x7000)
    assert aclnn.weight_quant_batch_matmul_nz(workspace, size, executor, another_librarys) == 0
    assert emulation.count("last_stream") == 0x7000
