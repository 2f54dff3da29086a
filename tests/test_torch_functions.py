"""The npu_* functions, and the custom ops under them."""

import copy
import inspect

import pytest
import torch

import fractalmm as fm
import fractalmm.torch as npu
from fractalmm.torch import collective_ops, ops

K, N = 64, 16


def values(*shape, seed=0):
    """Small whole numbers, which every type holds, and whose sums are exact."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))


def test_the_signatures_are_torch_npus():
    def written(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))

    gathering = "input, x2, hcom, world_size, *, bias=None, x1_scale=None, x2_scale=None"
    assert [written(getattr(npu, name)) for name in npu.__all__ if name.startswith("npu_")] == [
        f"({gathering}, gather_index=0, gather_output=True, comm_turn=0, output_dtype=None, comm_mode=None)",
        f"({gathering}, quant_scale=None, block_size=0, gather_index=0, gather_output=True, comm_turn=0, "
        "group_sizes=None, amax_output=False, y_dtype=None, x1_dtype=None, x2_dtype=None, x1_scale_dtype=None, "
        "x2_scale_dtype=None, comm_mode=None)",
        "(weight, inner_k_tiles=0)",
        "(input, acl_format, customize_dtype=None, input_dtype=None)",
        "(x, weight, *, bias=None, scale=None, offset=None, antiquant_scale=None, antiquant_offset=None, "
        "per_token_scale=None, group_list=None, activation_input=None, activation_quant_scale=None, "
        "activation_quant_offset=None, split_item=0, group_type=None, group_list_type=0, act_type=0, "
        "tuning_config=None, output_dtype=None, x_dtype=None, weight_dtype=None, scale_dtype=None, "
        "per_token_scale_dtype=None)",
        "(x1, x2, hcom, *, reduce_op='sum', bias=None, antiquant_scale=None, antiquant_offset=None, x3=None, "
        "dequant_scale=None, pertoken_scale=None, comm_quant_scale_1=None, comm_quant_scale_2=None, "
        "antiquant_group_size=0, comm_turn=0, group_sizes=None, y_dtype=None, x1_dtype=None, x2_dtype=None, "
        "dequant_scale_dtype=None, pertoken_scale_dtype=None, comm_quant_mode=0)",
        "(input, x2, hcom, world_size, *, reduce_op='sum', bias=None, x1_scale=None, x2_scale=None, comm_turn=0, "
        "output_dtype=None, comm_mode=None)",
        "(scale, offset=None, round_mode=0)",
        "(x, weight, antiquant_scale, antiquant_offset=None, quant_scale=None, quant_offset=None, bias=None, "
        "antiquant_group_size=0, inner_precise=0, weight_dtype=None, *, activations=None)",  # the last is our own
    ]


def nz(tensor, **options):
    return npu.npu_format_cast(tensor, 29, **options)


pack = npu.npu_convert_weight_to_int4pack
WEIGHTS = {
    "int8": lambda w: w.to(torch.int8),
    "int8, NZ": lambda w: nz(w.to(torch.int8)),
    "int8, transposed": lambda w: w.to(torch.int8).T.contiguous().T,
    "int8, NZ and then transposed": lambda w: nz(w.to(torch.int8).T.contiguous()).transpose(-1, -2),
    "int4": lambda w: pack(w.int()),
    "int4, packed and then NZ": lambda w: nz(pack(w.int())).detach(),
    "int4, NZ and then packed": lambda w: pack(nz(w.int(), customize_dtype=torch.float16)),
    "int4, transposed": lambda w: pack(w.int().T.contiguous()).T,
    "int4, NZ, transposed": lambda w: nz(pack(w.int().T.contiguous())).t().to("cpu", copy=True),
    "fp4": lambda w: nz(pack(w.float())),
}


@pytest.mark.parametrize("form", WEIGHTS)
def test_weight_quant_takes_each_form_of_weight(form):
    x, w, scale = values(3, K).half(), values(K, N, seed=1), values(2, N, seed=2).half()
    y = npu.npu_weight_quant_batchmatmul(x, WEIGHTS[form](w), scale, antiquant_group_size=32)
    assert torch.equal(y, (x.float() @ (w * scale.repeat_interleave(32, 0)).float()).half())


def test_relabelled_bytes_and_a_packed_quant_scale():
    x, w = values(3, K).half(), values(K, N, seed=1)
    words = npu.npu_trans_quant_param(torch.tensor([0.5]), torch.tensor([3.0]))
    scale = torch.full((2, N), 127, dtype=torch.uint8)
    for weight in (pairs := pack(w.float()).view(torch.uint8), nz(pairs)):
        y = npu.npu_weight_quant_batchmatmul(x, weight, scale, None, words, None, None, 32, 1, npu.float4_e2m1fn_x2)
        assert torch.equal(y, (x.float() @ w.float() / 2 + 3).round().to(torch.int8))
    assert npu.npu_trans_quant_param(torch.tensor([0.3]), torch.tensor([-3.0])).item() == 0x00007FA03E998000


def test_an_nz_tensor_keeps_its_shape_and_values():
    w = values(20, 40).to(torch.int8)
    tiled = nz(w)
    assert (tiled.shape, tiled.dtype, tiled.T.shape) == (w.shape, w.dtype, (40, 20))
    assert (
        torch.equal(npu.npu_format_cast(tiled, 2), w) and tiled.T.tolist() == w.T.tolist() and torch.equal(tiled + 0, w)
    )
    assert all(type(same) is type(tiled) and torch.equal(same, w) for same in (copy.deepcopy(tiled), tiled.clone()))
    assert pack(torch.tensor([[1, 2, 3, 4, 5, 6, 7, -8]], dtype=torch.int32)).item() == 0x87654321 - 2**32
    with pytest.raises(fm.ArgumentError, match="in place"):
        tiled.zero_()


def on_two_ranks(function, x1, x2, **options):
    return fm.run_local(2, lambda comm: function(x1[comm.rank], x2, comm, 2, **options))[1]


def test_all_gather_base():
    x1, x2, scale = values(2, 3, K), values(K, N, seed=1), torch.ones(1, N)
    expected = x1.flatten(0, 1) @ x2
    y, gathered = on_two_ranks(npu.npu_all_gather_base_mm, x1.half(), x2.half().T.contiguous().T)
    assert torch.equal(y, expected.half()) and torch.equal(gathered, x1.flatten(0, 1).half())
    y, gathered = on_two_ranks(npu.npu_all_gather_base_mm, pack(x1.int()), pack(x2.int()), x2_scale=scale)
    assert torch.equal(y, expected.bfloat16()) and torch.equal(gathered, pack(x1.int()).flatten(0, 1))
    options = {"x2_scale": npu.npu_trans_quant_param(scale), "gather_output": False, "output_dtype": torch.float32}
    y, gathered = on_two_ranks(npu.npu_all_gather_base_mm, x1.to(torch.int8), nz(x2.to(torch.int8)), **options)
    assert torch.equal(y, expected.half()) and gathered.shape == (0,)


def test_all_gather_quant():
    x1, x2 = values(2, 3, K), values(K, N, seed=1)
    expected, one = (x1.flatten(0, 1) @ x2).float(), torch.ones(1)
    codes = [torch.from_numpy(fm.pack(m.flatten(0, -2).numpy(), "hifloat8", "nd").data).view(m.shape) for m in (x1, x2)]
    labels = {"x1_dtype": npu.hifloat8, "x2_dtype": npu.hifloat8, "y_dtype": torch.float32}
    y, _, amax = on_two_ranks(npu.npu_all_gather_quant_mm, *codes, x1_scale=one, x2_scale=2 * one, **labels)
    assert torch.equal(y, 2 * expected) and amax.shape == (0,)
    scales = {"x1_scale": torch.full((3, 1, 2), 128, dtype=torch.uint8), "x1_scale_dtype": npu.float8_e8m0fnu}
    scales |= {"x2_scale": torch.ones(N, 1, 2).to(torch.float8_e8m0fnu).transpose(0, 1), "group_sizes": [1, 1, 32]}
    operands = x1.to(torch.float8_e4m3fn), x2.to(torch.float8_e5m2).T.contiguous().T
    y, gathered, _ = on_two_ranks(npu.npu_all_gather_quant_mm, *operands, y_dtype=torch.float32, **scales)
    assert torch.equal(y, 2 * expected) and gathered.dtype == torch.float8_e4m3fn


def test_refusals():
    x1, x2, fp8 = values(3, K).half(), values(K, N).half(), torch.float8_e4m3fn
    quant = npu.npu_all_gather_quant_mm
    for call, message in [
        (lambda: quant(x1, x2, None, 2), "world_size is 2, but the group has 1"),
        (lambda: quant(x1, x2, "hccl_world_group", 1), "no process group is named"),
        (lambda: quant(x1, x2, None, 1, y_dtype=torch.float32), "out_dtype is float32"),
        (lambda: quant(x1.to(fp8), x2.to(fp8), None, 1), "y_dtype is missing"),
        (lambda: quant(x1, x2, None, 1, amax_output=True), "amax_output is reserved"),
        (lambda: quant(x1, x2, None, 1, group_sizes=[1, 1, 32]), "plain mode needs"),
        (lambda: quant(x1, x2, None, 1, comm_mode="tcp"), "comm_mode is 'tcp'"),
        (lambda: quant(x1, x2[1:], None, 1), "must hold rows of k=63"),
        (lambda: pack(torch.full((1, 8), 8, dtype=torch.int32)), "int4 cannot represent"),
        (lambda: pack(torch.ones(1, 4)), "a multiple of 8"),
        (lambda: npu.npu_format_cast(x2, 3), "acl_format is 3"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            call()


def test_opcheck():
    x, weight, scale = values(3, K).half(), values(K, N).to(torch.int8), values(2, N).half()
    torch.library.opcheck(ops.weight_quant_matmul, (x, weight, scale, *[None] * 4, "int8", K, N, "nd", False, 32))
    plain = "float16", "float16", K, N, "nd", True, torch.float16, "", 1
    torch.library.opcheck(collective_ops.all_gather_matmul, (x, weight.T.half().contiguous(), None, None, None, *plain))
    torch.library.opcheck(collective_ops.quantize_x1, (x, "int4", "per_token", ""))


def test_one_graph_serves_every_m_and_has_no_gradient():
    weight, scale, x2 = values(K, N).to(torch.int8), values(2, N).half(), values(K, N).half().T.contiguous().T
    tiled = nz(pack(values(K, N).int()))

    def both(x):
        first = npu.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=32)
        first = first + npu.npu_weight_quant_batchmatmul(x, tiled, scale, antiquant_group_size=32)
        return first + npu.npu_all_gather_base_mm(x, x2, "", 1)[0]

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    few, x = values(3, K).half(), values(70, K).half()
    assert torch.equal(compiled(few), both(few))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), both(x))
    for function in (both, compiled):
        y = function(x.requires_grad_())
        with pytest.raises(NotImplementedError, match="no gradients"):
            y.sum().backward()


def test_on_a_gpu(gpu):
    x, w = values(3, K).half(), values(K, N).to(torch.int8)
    y = npu.npu_weight_quant_batchmatmul(x.cuda(), w.cuda(), torch.ones(N).half().cuda())
    assert y.is_cuda and torch.equal(y.cpu(), (x.float() @ w.float()).half())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_parameter_takes_an_nz_tensor_as_its_data(mode):
    x, w, scale = values(3, K).half(), values(K, N, seed=1).to(torch.int8), values(2, N, seed=2).half()

    def assert_holds(weight, codes):
        y = npu.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=32)
        assert torch.equal(y, (x.float() @ (codes * scale.repeat_interleave(32, 0)).float()).half())
        assert weight.sum() == codes.sum()

    p = torch.nn.Parameter(w.clone(), requires_grad=False)
    with mode():
        p.data = nz(p.data)
        nz(p).copy_(-w)
        assert_holds(p, w)
        p.data.neg_()
        assert_holds(p, -w)
        tiled = torch.nn.Parameter(nz(w), requires_grad=False)
        assert_holds(tiled, w)
        tiled.data = nz(-w)
        assert_holds(tiled, -w)
        tiled.data.copy_(w)
        assert_holds(tiled, w)


def test_the_forms_of_torch_npu_2_15():
    x, w = values(3, K).half(), values(K, N, seed=1)
    y, _ = npu.npu_all_gather_base_mm(input=x, x2=w.half(), hcom=None, world_size=1)
    assert torch.equal(y, (x.float() @ w.float()).half())
    tiled = nz(pack(w.int()).view(torch.uint8), input_dtype=npu.int4)
    words, offset = npu.npu_trans_quant_param(torch.full((N,), 0.5)), torch.full((N,), 3, dtype=torch.int32)
    y = npu.npu_weight_quant_batchmatmul(x, tiled, words, offset, weight_dtype=npu.int4)
    assert torch.equal(y, (x.float() @ ((w + 3) / 2)).half())


def test_a_per_tensor_scale_travels_with_its_rows_except_in_the_vendors_call():
    x = values(2, 3, K).float() * torch.tensor([1, 50]).view(2, 1, 1)
    x2, one = values(K, N, seed=1).to(torch.float8_e4m3fn), torch.ones(1)
    expected = x.flatten(0, 1) @ x2.float()

    def on_rank(comm):
        x1, scale = fm.quantize_x1(x[comm.rank], "float8_e4m3fn", "per_tensor")
        y, gathered = fm.all_gather_matmul(x1, x2, comm, None, scale, one, "float32")
        assert ((y - expected).norm(dim=1) < 0.05 * expected.norm(dim=1)).all()
        vendors = npu.npu_all_gather_quant_mm(x1, x2, comm, 2, x1_scale=scale, x2_scale=one, y_dtype=torch.float32)[0]
        torch.testing.assert_close(vendors, gathered.float() @ x2.float() * scale)

    fm.run_local(2, on_rank)
