"""`npu_grouped_matmul`, on small whole numbers, whose results are exact."""

import pytest
import torch
from support import thorough

import fractalmm as fm
import fractalmm.torch as npu

GROUPS, K, N = 3, 64, 16
COUNTS = torch.tensor([2, 0, 3])


def case(groups_along_k=(), dtype=torch.float32):
    """x, the weight, the keywords, and each group's result."""
    torch.manual_seed(0)
    x, weight = torch.randint(-3, 4, (5, K)).to(dtype), torch.randint(-8, 8, (GROUPS, K, N), dtype=torch.int8)
    scale, offset = (torch.randint(1, 4, (GROUPS, *groups_along_k, N)).to(dtype) for _ in range(2))
    bias = torch.randint(-9, 9, (GROUPS, N)).float()
    by_row = [f.view(GROUPS, -1, N).repeat_interleave(K * GROUPS * N // f.numel(), 1).float() for f in (scale, offset)]
    dense = (weight + by_row[1]) * by_row[0]
    ys = [(rows.float() @ dense[g] + bias[g]).to(dtype) for g, rows in enumerate(x.split(COUNTS.tolist()))]
    return x, weight, {"antiquant_scale": [scale], "antiquant_offset": [offset], "bias": [bias]}, ys


def test_one_stack_by_channel_with_each_kind_of_group_list():
    x, weight, factors, ys = case()
    tiled = npu.npu_format_cast(weight, 29)
    assert torch.equal(npu.npu_format_cast(tiled, 2), weight) and torch.equal(tiled.mT.clone(), weight.mT)
    for stack in (weight, tiled, tiled.to("cpu", copy=True)):
        for rows in ({"group_list": COUNTS.cumsum(0)}, {"group_list": COUNTS, "group_list_type": 1}):
            (y,) = npu.npu_grouped_matmul([x], [stack], **factors, **rows, split_item=3, group_type=0, scale=[])
            assert torch.equal(y, torch.cat(ys))
    (y,) = npu.npu_grouped_matmul([torch.cat([x, x])], [tiled], **factors, group_list=[2, 2, 5], split_item=2)
    assert y.shape == (10, N) and torch.equal(y[:5], torch.cat(ys))


@pytest.mark.parametrize(("transposed", "dtype"), [(False, torch.float32), thorough(True, torch.bfloat16)])
def test_int4_in_groups_eagerly_and_compiled(transposed, dtype):
    x, weight, factors, ys = case((2,), dtype)
    turn = (lambda tensor: tensor.mT) if transposed else (lambda tensor: tensor)
    lines = turn(weight).int().contiguous()
    carriers = [turn(npu.npu_convert_weight_to_int4pack(each)) for each in (lines, npu.npu_format_cast(lines, 29))]

    def multiply(x, stack, totals):
        return npu.npu_grouped_matmul([x], [stack], **factors, group_list=totals, split_item=3, group_type=0)[0]

    for function in (multiply, torch.compile(multiply, fullgraph=True, dynamic=True, backend="aot_eager")):
        assert all(torch.equal(function(x, stack, COUNTS.cumsum(0)), torch.cat(ys)) for stack in carriers)


def test_lists_of_matrices():
    x, weight, factors, ys = case()
    factors = {name: list(tensor) for name, (tensor,) in factors.items()}
    for xs, rows in (([x], {"group_list": [2, 2, 5]}), (x.split(COUNTS.tolist()), {"group_type": -1})):
        apart = npu.npu_grouped_matmul(xs, list(weight), **factors, **rows)
        assert all(torch.equal(y, expected) for y, expected in zip(apart, ys, strict=True))
        assert torch.equal(*npu.npu_grouped_matmul(xs, list(weight), **factors, **rows, split_item=2), torch.cat(ys))
    with pytest.raises(fm.ArgumentError, match=r"groups of \[2, 0, 4\] rows"):
        npu.npu_grouped_matmul([x], list(weight), **factors, group_list=[2, 2, 6])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({name: [torch.ones(N)]}, f"^{name} is given") for name in ("scale", "offset", "per_token_scale")),
        ({"act_type": 5}, "act_type is given"),
        ({"x_dtype": npu.hifloat8}, "x_dtype is given"),
        ({"antiquant_scale": None}, "antiquant_scale is missing"),
        ({"antiquant_scale": [torch.ones(GROUPS, 3, N)]}, "3 groups along k"),
        ({"bias": torch.ones(GROUPS, N)}, "bias must be a list"),
        ({"output_dtype": torch.int8}, "output_dtype is"),
        ({"group_type": 2}, "group_type is 2"),
        ({"group_list_type": 2}, "group_list_type is 2"),
        ({"group_list": None}, "with a group_list"),
        ({"group_list": [2, 5]}, "must be 3 integers"),
        ({"group_list": [2, 1, 5]}, "counts"),
        ({"group_list": [2, 3, 1]}, "counts"),
        ({"group_list": [2, 2, 6]}, "counts"),
    ],
)
def test_what_is_refused(changes, message):
    x, weight, factors, _ = case()
    with pytest.raises(fm.ArgumentError, match=message):
        npu.npu_grouped_matmul([x], [weight], **factors | {"group_list": [2, 2, 5], "split_item": 3} | changes)
