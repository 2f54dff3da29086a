import copy
import gc
import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fractalmm as fm
from fractalmm.torch import AllGatherLinear, QuantLinear, quantize_model

K = 64


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def layer(**options):
    return QuantLinear.from_linear(nn.Linear(K, K), "int4", 32, **options)


def dense(layer, x):
    return nn.functional.linear(x, layer.weight, layer.bias)


def test_it_matches_its_dequantised_weight_on_any_input():
    own = layer()
    for x in (torch.randn(2, 3, K), torch.randn(K), torch.randn(0, K), torch.randn(K, 5).T):
        torch.testing.assert_close(own(x), dense(own, x))
    with pytest.raises(fm.ArgumentError, match=r"x has shape \(2, 63\)"):
        own(torch.randn(2, 63))
    with pytest.raises(fm.ArgumentError, match="x is float64"):
        own(torch.randn(2, K).double())


def test_it_sees_tensors_that_are_changed_or_replaced():
    own, other, x = layer(), layer(), torch.randn(3, K)
    own(x)
    own.scale.mul_(2)
    own.bias.data = torch.randn(2 * K)[::2]
    torch.testing.assert_close(own(x), dense(own, x))
    own.scale = own.scale.T.contiguous().T
    own(x)
    own.scale.mul_(2)
    torch.testing.assert_close(own(x), dense(own, x))
    own.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(own(x), other(x))


def test_converting_its_dtype_leaves_its_bytes_and_scales():
    own = layer(scale_dtype="float32", offset=True)
    before = {name: buffer.clone() for name, buffer in own.named_buffers()}
    own.half().to(torch.bfloat16).double().type(torch.bfloat16).share_memory()
    assert all(torch.equal(b, before[name]) and b.dtype == before[name].dtype for name, b in own.named_buffers())
    assert own.bias.dtype == own.weight.dtype == torch.bfloat16 and own.packed.is_shared()
    assert {(b.device.type, b.dtype) for b in own.to("meta").buffers()} == {("meta", b.dtype) for b in before.values()}
    assert own(torch.empty(3, K, device="meta", dtype=torch.bfloat16)).shape == (3, K)


def test_copies_and_saved_state():
    own, x = layer(), torch.randn(3, K)
    expected, whole, fresh = own(x), io.BytesIO(), layer()
    torch.save(own, whole)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(own.state_dict())))
    copies = fresh, copy.deepcopy(own), torch.load(io.BytesIO(whole.getvalue()), weights_only=False)
    own.packed.zero_()
    assert all(torch.equal(each(x), expected) for each in copies)


def test_the_state_of_another_kind_of_layer_is_refused():
    for other, message in [
        (QuantLinear.from_linear(nn.Linear(K, K), "float4_e2m1fn", 32), "form is"),
        (layer(transposed=True), "form is"),
        (layer(scale_dtype="float16"), "scale is torch.float16"),
        (layer(offset=True), "offset is"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer().load_state_dict(other.state_dict(), strict=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(K, K)
        self.first, self.second, self.head, self.kept = (nn.Linear(K, K) for _ in range(4))
        self.second.weight, self.head.weight, self.again = self.first.weight, self.embedding.weight, self.first
        self.encoder = nn.TransformerEncoderLayer(K, 2, K, batch_first=True)

    def forward(self, tokens):
        return self.head(self.encoder(self.kept(self.again(self.second(self.first(self.embedding(tokens)))))))


def test_quantize_model():
    model, tokens = Model().eval(), torch.arange(6).view(2, 3)
    plain = copy.deepcopy(model)
    report = quantize_model(model, "int4", 32, skip="kept")
    assert report.quantized == ["first", "second", "again", "encoder.linear1", "encoder.linear2"]
    attention = "encoder.self_attn.out_proj", "encoder.self_attn.in_proj_weight"
    assert set(report.left_alone) == {"embedding", "head", "kept", *attention} and "shares its weight" in str(report)
    for name in report.quantized:
        plain.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
    torch.testing.assert_close(model(tokens), plain(tokens))
    for each in (model, copy.deepcopy(model), copy.deepcopy(model).half().to("meta")):
        assert each.again is each.first and each.second.packed is each.first.packed
        assert each.second.bias is not each.first.bias
    assert "head" in quantize_model(Model(), untie=True).quantized


def test_a_model_that_cannot_be_quantised_is_left_whole():
    model = Model()
    model.kept.weight[0, 0] = torch.nan
    with pytest.raises(fm.ArgumentError, match="kept: dense holds nan"):
        quantize_model(model)
    with pytest.raises(fm.ArgumentError, match="'lm_head', which matches no layer"):
        quantize_model(model, skip=["lm_head"])
    assert not any(isinstance(module, QuantLinear) for module in model.modules())


def test_layers_compile_whole_with_dynamic_rows():
    model = nn.Sequential(layer(), AllGatherLinear.from_linear(nn.Linear(K, 16), None, "int8", "per_token"))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x := torch.randn(3, K)), model(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x := torch.randn(40, K)), model(x))


def test_a_gradient_that_it_lacks_is_refused_only_when_it_is_asked_for():
    with torch.enable_grad():
        y = layer()(torch.randn(3, K), fm.epilogues.relu())
        with pytest.raises(NotImplementedError, match="no gradients"):
            y.sum().backward()
    with pytest.raises(NotImplementedError, match="no gradients"):
        torch.func.jvp(layer(), (torch.randn(3, K),), (torch.ones(3, K),))


def test_pytorchs_other_ways_of_calling_a_layer():
    own, x = layer(), torch.randn(2, 3, K)
    expected = own(x)
    assert torch.equal(own(torch._neg_view(-x)), expected) and torch.equal(torch.vmap(own)(x), expected)
    assert torch.equal(torch.export.export(own, (2 * x,)).module()(x), expected)


@pytest.mark.parametrize(
    ("dtype", "mode", "error"),
    [
        (None, None, 0.01),
        ("int8", "per_token", 0.02),
        ("float8_e4m3fn", "per_tensor", 0.06),
        ("float8_e4m3fn", "mx", 0.06),
    ],
)
def test_all_gather_linear(dtype, mode, error):
    linear, x = nn.Linear(K, 16).bfloat16(), torch.randn(4, 3, K).bfloat16()
    linear.bias += 1

    def on_rank(comm):
        own = copy.deepcopy(AllGatherLinear.from_linear(linear, comm, dtype, mode)).bfloat16()
        return own(x.chunk(2)[comm.rank] * (1 + comm.rank)).detach()

    expected = linear(torch.cat([x[:2], 2 * x[2:]])).float()
    for y in fm.run_local(2, on_rank):
        assert y.shape == (4, 3, 16) and (y.float() - expected).norm() < error * expected.norm()


def test_all_gather_linear_takes_packed_rows():
    own, x = AllGatherLinear.from_linear(nn.Linear(K, 16), None, "int4", "per_token"), torch.randn(3, K)
    assert torch.equal(own(*fm.quantize_x1(x, "int4", "per_token"), torch.float32), own(x))
    with pytest.raises(fm.ArgumentError, match=f"must be ND rows of {K} int4"):
        own(fm.pack(np.ones((3, K)), "int4"))


def test_a_block_scaled_weight_is_shared_out_in_whole_blocks():
    x2, scale = fm.quantize_x2(np.random.default_rng(0).standard_normal((K, 300)), "float8_e4m3fn", "per_block")
    shards = [fm.shard_x2(x2, scale, rank, 2) for rank in range(2)]
    assert [columns for *_, columns in shards] == [slice(0, 128), slice(128, 300)]
    x = torch.randn(2, 128, K)
    parts = fm.run_local(2, lambda comm: AllGatherLinear(*shards[comm.rank][:2], comm=comm)(x[comm.rank]))
    assert torch.equal(torch.cat(parts, 1), AllGatherLinear(x2, scale)(x.flatten(0, 1)))


def test_on_a_gpu(gpu):
    own, x = QuantLinear.from_linear(nn.Linear(K, K, bias=False), "int8").half(), torch.randn(3, K).half()
    expected = own(x)
    y = own.cuda()(x.cuda())
    assert y.is_cuda and own.scale.dtype == torch.bfloat16
    torch.testing.assert_close(y.cpu(), expected)


@pytest.mark.parametrize("make", [layer, lambda: AllGatherLinear.from_linear(nn.Linear(K, K).bfloat16())])
def test_autocast_gives_what_nn_linear_does(make):
    own, x = make(), torch.randn(3, K)
    with torch.autocast("cpu", torch.bfloat16):
        y = own(x)
        assert y.dtype == nn.Linear(K, K)(x).dtype
    assert torch.equal(y, own(x.bfloat16()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda own, d: setattr(own.weight, "data", d),
        lambda own, d: setattr(own, "weight", nn.Parameter(d)),
        lambda own, d: own.weight.__setitem__(3, 0),
        lambda own, d: own.weight.T.add_(d),
        lambda own, d: own.weight.data.copy_(d),
        lambda own, d: own.weight.mul_(3),
        lambda own, d: own.weight.numpy().fill(0),
        lambda own, d: torch._foreach_add_([own.weight], [d]),
        lambda own, d: torch.add(d, d, out=own.weight),
        lambda own, d: nn.init.zeros_(own.weight),
    ],
)
def test_a_write_to_the_weight_that_cannot_take_effect_raises(write, mode):
    own = layer()
    with mode(), pytest.raises(ValueError, match=r"packed|read-only"):
        write(own, torch.ones(K, K))


def test_the_writes_to_the_weight_that_take_effect():
    own, other, x = layer(), layer(), torch.randn(3, K)
    before = own.weight.clone()
    own.weight.div_(4)
    assert torch.equal(own.weight, before / 4)
    other.weight, other.bias = own.weight, own.bias
    assert other.packed is own.packed and torch.equal(other(x), own(x))


def test_a_weight_follows_its_layers_memory():
    own, x = layer(), torch.randn(3, K)
    w = own.quantized_weight()
    expected, y = fm.weight_quant_matmul(x, w), own(x)
    own.share_memory()
    overwriting = [torch.full_like(buffer, 99) for buffer in own.buffers() for _ in range(20)]
    assert torch.equal(fm.weight_quant_matmul(x, w), expected) and torch.equal(own(x), y)
    del overwriting
    own.packed.untyped_storage().resize_(0)
    for call in (lambda: own(x), lambda: fm.weight_quant_matmul(x, w)):
        with pytest.raises(fm.ArgumentError, match="freed"):
            call()


def test_an_expanded_scale_or_bias_at_the_same_address():
    own, x = layer(), torch.randn(3, K)
    own(x)
    own.scale = own.scale[:1].expand(2, K)
    torch.testing.assert_close(own(x), dense(own, x))
    own.bias.data = own.bias.data[:1].expand(K)
    torch.testing.assert_close(own(x), dense(own, x))


def test_a_call_leaves_its_input_resizable_and_does_not_hold_it():
    own, x = layer(), torch.randn(3, K)
    own(x), fm.weight_quant_matmul(x, own.quantized_weight())
    assert x.resize_(9, K).shape == (9, K)
    held = [StorageWeakRef(tensor.untyped_storage()) for tensor in (x, own.packed)]
    del x, own
    gc.collect()
    assert all(storage.expired() for storage in held)


def test_autograd_sees_a_write_to_out():
    w, x, gain = layer().quantized_weight(), torch.randn(3, K), torch.ones(K, requires_grad=True)
    for _ in range(2):  # the second call is a replay
        with torch.enable_grad():
            loss = (gain * (out := torch.ones(3, K))).sum()
        fm.weight_quant_matmul(x, w, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    own, parts = layer(), [torch.randn(2, K), torch.randn(5, K)]
    found = own(torch.nested.nested_tensor(parts, layout=layout)).unbind()
    assert [torch.equal(y, own(x)) for x, y in zip(parts, found, strict=True)] == [True, True]


def test_a_layer_on_the_meta_device_gives_no_result_for_real_rows():
    for mode in (torch.no_grad, torch.enable_grad):
        with mode(), pytest.raises(fm.ArgumentError, match="is on meta, but"):
            layer().to("meta")(torch.randn(3, K))


def test_a_dense_layer_and_a_quantised_one_refuse_each_others_state():
    for source, destination in ((layer(), nn.Linear(K, K)), (nn.Linear(K, K), layer())):
        with pytest.raises(RuntimeError, match=r"size mismatch for weight|weight is dense"):
            destination.load_state_dict(source.state_dict(), strict=False)


def test_quantised_rows_need_their_scales():
    own = AllGatherLinear.from_linear(nn.Linear(K, 16), None, "int8", "per_token")
    with pytest.raises(fm.ArgumentError, match="x_scale is missing, but per_token mode needs it"):
        own(torch.ones(3, K, dtype=torch.int8))
