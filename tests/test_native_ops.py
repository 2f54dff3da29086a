"""Compiled graphs reach the kernels through a native op."""

import sys

import pytest
import torch
from support import constant_weight
from torch._dynamo.utils import counters

import fractalmm as fm
from fractalmm.packaging.cache import source_digest
from fractalmm.torch import QuantLinear, layers, ops
from fractalmm.torch.native_ops import fields_of

NATIVE = torch.ops.fractalmm.launch_weight_quant_matmul.default
FORM = ops.weight_quant_form(False, ("int4", 64, 16, "nz", False, 0, None))


@pytest.fixture
def layer():
    return QuantLinear(constant_weight("int4", 64, 16), torch.ones(16, dtype=torch.float16))


def inputs(layer, x):
    return x, layer.packed, layer.scale, None, None, layer.bias, *[None] * 6


def our_python_in(call):
    """The files of fractalmm, or of PyTorch's custom ops, in which a function runs."""
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {file for file in files if file.startswith((*fm.__path__, *torch._library.__path__))}


def test_no_python_runs_between_a_compiled_graph_and_the_kernel(layer):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, more = torch.ones(3, 64, dtype=torch.float16), torch.ones(9, 64, dtype=torch.float16)
    assert (compiled(x) == 65).all() and ops.__file__ in our_python_in(lambda: layer(x))
    assert our_python_in(lambda: compiled(more)) == {layers.__file__}  # the name that the compiled frame keeps
    assert compiled(more).tolist() == [[65] * 16] * 9


def test_an_exported_program_keeps_the_op_that_has_a_gradient(layer):
    program = torch.export.export(layer, (x := torch.ones(3, 64, dtype=torch.float16),)).run_decompositions()
    program.module()(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.float().sum(0).half().expand(3, -1), rtol=2e-3, atol=1e-2)


def test_it_meets_pytorchs_rules_for_ops(layer):
    torch.library.opcheck(NATIVE, (*inputs(layer, torch.ones(2, 3, 64, dtype=torch.float16)), FORM))


def test_strided_empty_and_bad_arguments(layer):
    wide = torch.ones(3, 128, dtype=torch.float16)
    wide[:, 1::2] = torch.nan
    for x in (wide[:, ::2].clone(), wide[:, ::2], wide[:0, ::2]) * 2:
        assert NATIVE(*inputs(layer, x), FORM).tolist() == [[65] * 16] * len(x)
    with pytest.raises(RuntimeError, match=r"ArgumentError: x has shape \(3, 128\)"):
        NATIVE(*inputs(layer, wide), FORM)


def test_it_keeps_no_tensor(layer):
    x = torch.ones(3, 64, dtype=torch.float16)
    for _ in range(3):
        y = NATIVE(*inputs(layer, x), FORM)
        with pytest.raises(RuntimeError, match="scale has shape"):
            NATIVE(x, layer.packed, x, *[None] * 9, FORM)
    assert (x._use_count(), y._use_count(), layer.packed._use_count()) == (1, 1, 1)


def test_a_form_can_be_written_into_cpp_as_it_is():
    """Inductor's `cpp_wrapper` does not escape a custom op's strings."""
    form = ops.fused_form("weight_quant_matmul", ("int4", 64, 16, "nz", False, 32, "int8"), "t0 *\t2", 1, torch.float32)
    assert form.isprintable() and not set(form) & set('"\\') and fields_of(form)["epilogue"] == "t0 * 2.0"


def test_a_graph_that_another_release_compiled_is_not_reused(layer, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    tag, hits = torch.compiler.config.cache_key_tag, []
    for release in (tag.replace(source_digest("operators", "torch"), "earlier"), tag, tag):
        torch.compiler.reset(), counters.clear()
        with torch.compiler.config.patch(cache_key_tag=release), torch.no_grad():
            assert torch.compile(layer)(torch.ones(1, 64, dtype=torch.float16)).tolist() == [[65] * 16]
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 0, 1]
