import numpy as np
import pytest
from support import BF16, E8M0, FP4, bits, constant_weight, random_weight

import fractalmm as fm

X, W = np.ones((3, 64), "float16"), constant_weight("int4", 64, 64, 32)
ONE = np.ones(1, "float32")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[:, :63]}, r"x has shape \(3, 63\).*needs \(\.\.\., 64\)"),
        ({"x": np.float16(1)[...]}, r"x has shape \(\)"),
        ({"x": X.astype(float)}, "x is float64, but must be float16 or bfloat16 or float32"),
        ({"x": X.astype(">f2")}, "x is >f2"),
        ({"x": X.tolist()}, "x is a list"),
        ({"x": np.ma.array(X)}, "masked"),
        ({"w": W.packed}, "w is a Packed, but must be a QuantizedWeight"),
        ({"bias": X[0, :5]}, r"bias has shape \(5,\), but n=64 needs \(64,\) or \(1, 64\)"),
        ({"bias": X[0].astype(BF16)}, "bias is bfloat16, but must be float16 or float32"),
        ({"quant_scale": ONE.astype("float16")}, "quant_scale is float16"),
        ({"quant_scale": ONE.repeat(2)}, r"quant_scale has shape \(2,\)"),
        ({"quant_offset": ONE}, "quant_offset is given without quant_scale"),
        ({"quant_scale": ONE, "quant_offset": ONE.repeat(64)}, r"quant_offset has shape \(64,\)"),
        ({"quant_scale": ONE, "quant_offset": ONE.astype(int)}, "quant_offset is int64"),
        ({"out": X[:2]}, r"out has shape \(2, 64\)"),
        ({"out": X.astype("float32")}, "out is float32, but must be float16"),
        ({"out": np.broadcast_to(X, X.shape)}, "read-only"),
        ({"out": np.lib.stride_tricks.as_strided(X, strides=(0, 2))}, "share memory"),
    ],
)
def test_bad_calls(changes, message):
    with pytest.raises(fm.ArgumentError, match=message):
        fm.weight_quant_matmul(**{"x": X, "w": W, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"packed": W.packed.data}, "must be a Packed"),
        ({"packed": W.packed.with_layout("nd")}, "must be FRACTAL_NZ"),
        ({"packed": fm.pack(np.ones((64, 64)), "float16")}, "weight is float16"),
        ({"packed": fm.pack(np.ones((0, 64)), "int4")}, "at least 1"),
        ({"packed": fm.pack(np.ones((64, 64)), FP4), "offset": W.scale}, "takes none"),
        ({"group_size": 48}, "group_size is 48, but must be 0 .* multiple of 32"),
        ({"group_size": -32}, "group_size is -32"),
        ({"group_size": 0}, r"scale has shape \(2, 64\)"),
        ({"scale": W.scale.astype(float)}, "scale is float64"),
        ({"scale": W.scale.astype("uint8")}, f"scale is {E8M0}, which needs a {FP4} weight"),
        ({"offset": W.scale[0]}, r"offset has shape \(64,\)"),
    ],
)
def test_bad_weights(changes, message):
    with pytest.raises(fm.ArgumentError, match=message):
        fm.QuantizedWeight(**{"packed": W.packed, "scale": W.scale, "group_size": 32, **changes})


@pytest.mark.parametrize(
    "changes",
    [
        {"k": 0},
        {"n": 2**31},
        {"k": 64.0},
        {"weight": "int2"},
        {"transposed": "no"},
        {"group_size": 32, "per_tensor": True},
    ],
)
def test_bad_operators(changes):
    with pytest.raises(fm.ArgumentError, match=f"^{[*changes][-1]} is "):
        fm.WeightQuantMatmul(**{"k": 64, "n": 64, **changes})


def test_a_kernel_refuses_another_operators_arguments():
    kernel = fm.compile(fm.WeightQuantMatmul(64, 64, "float16", "int4", 32))
    assert (kernel(X, W) == 64).all()
    with pytest.raises(fm.ArgumentError, match="have n=32, but the kernel was compiled for n=64"):
        kernel(X, constant_weight("int4", 64, 32, 32))
    with pytest.raises(fm.ArgumentError, match="have bias='float16', but the kernel was compiled for bias=None"):
        kernel(X, W, bias=X[0])
    with pytest.raises(fm.ArgumentError, match="target is 'sparc', but must be 'cpu' or"):
        fm.compile(kernel.op, "sparc")


def test_batch_dimensions_and_an_empty_bias():
    for shape in [(64,), (2, 3, 64), (2, 0, 64)]:
        y = fm.weight_quant_matmul(np.ones(shape, "float16"), W, bias=X[0, :0])
        assert y.shape == shape and (y == 64).all()


def test_out_may_be_strided_or_overlap_any_input():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((700, 2048), np.float32), random_weight(rng, "int8", 2048, 2048, 32, "float32")
    expected = fm.weight_quant_matmul(x, w, bias=x[5])
    memory = np.concatenate([x, x[:1]])
    assert np.array_equal(fm.weight_quant_matmul(memory[:-1], w, bias=memory[5], out=memory[1:]), expected)
    assert np.array_equal(fm.weight_quant_matmul(x, w, bias=x[5], out=np.empty((2048, 700), "float32").T), expected)
    assert np.array_equal(fm.weight_quant_matmul(x[:64], w, bias=x[5], out=w.scale), expected[:64])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_torch_tensors_in_and_out(dtype):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(64, 64, dtype=getattr(torch, dtype))
    w, x = fm.quantize(layer.weight.T, "int8"), torch.randn(5, 64, dtype=layer.weight.dtype)
    with pytest.raises(fm.ArgumentError, match="bias requires a gradient"):
        fm.weight_quant_matmul(x, w, layer.bias)
    with torch.no_grad():
        y, out = fm.weight_quant_matmul(x, w, layer.bias), torch.empty_like(x)
        assert fm.weight_quant_matmul(x, w, layer.bias, out=out) is out
        torch.testing.assert_close(y, layer(x), atol=0.03, rtol=0)
    assert torch.equal(out, y)
    with pytest.raises(fm.ArgumentError, match="x is on meta"):
        fm.weight_quant_matmul(x.to("meta"), w)


def test_any_dlpack_array_comes_back_as_its_own_kind():
    torch, tvm_ffi = pytest.importorskip("torch"), pytest.importorskip("tvm_ffi")
    y = fm.weight_quant_matmul(tvm_ffi.from_dlpack(torch.ones(3, 64, dtype=torch.bfloat16)), W)
    assert isinstance(y, tvm_ffi.Tensor) and str(y.dtype) == "bfloat16"
    assert np.array_equal(torch.from_dlpack(y).view(torch.uint16).numpy(), bits(np.full((3, 64), 64, BF16)))
