"""`fm.use`: every front end takes its kernels from packages and a tuning database."""

import os

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from support import constant_weight, run_python

import fractalmm as fm
from fractalmm import aclnn, cli
from fractalmm.packaging import sources
from fractalmm.runtime.communicators.local import only_rank
from fractalmm.schedules.settings import Override, Tiling
from fractalmm.torch import QuantLinear, load_model, npu_weight_quant_batchmatmul
from fractalmm.tuning.database import Choice, Database
from fractalmm.tuning.lookup import key_here

X, W, X2 = np.ones((2, 64), np.float16), constant_weight("int8", 64, 16), np.ones((64, 16), np.float16)
LINEAR, GATHER = fm.WeightQuantMatmul.like(X, W), fm.AllGatherMatmul.like(X, X2)


@pytest.fixture(autouse=True)
def undone():
    yield
    fm.use()


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return fm.export({"linear": LINEAR, "gather": GATHER}, tmp_path_factory.mktemp("use") / "kernels", "portable")


@pytest.mark.thorough
def test_the_operators_that_a_process_used_are_all_that_it_needs(tmp_path):
    code = """
        import sys, numpy as np, fractalmm as fm
        fm.use(*sys.argv[1:])
        x, w = np.ones((2, 64), np.float16), fm.quantize(np.ones((64, 64), np.float32), "int8")
        results = [fm.weight_quant_matmul(x, w, epilogue=e) for e in (None, fm.epilogues.relu(), None)]
        print(*fm.used_operators(), float(results[1][0, 0].round()), "tvm" in sys.modules)
    """
    names = "weight_quant_matmul_64x64 weight_quant_matmul_64x64_1 64.0"
    export = f"fm.export(fm.used_operators(), {str(tmp_path / 'kernels')!r}, 'portable')"
    assert run_python(code + f"    {export}").startswith(names)
    used = code.replace("*sys.argv[1:]", repr(str(tmp_path / "kernels")))
    assert run_python(used, env={**os.environ, "XDG_CACHE_HOME": str(tmp_path / "empty")}) == f"{names} False"


def two_phases():
    y = np.empty((2, 16), np.float16)
    status, size, executor = aclnn.weight_quant_batch_matmul_nz_get_workspace_size(
        X, W.packed, W.scale, None, None, None, None, 0, y
    )
    if status:
        raise fm.CompileError(aclnn.get_recent_err_msg())
    assert aclnn.weight_quant_batch_matmul_nz(np.empty(size, np.uint8), size, executor, None) == 0
    return y


def npu():
    weight = torch.ones(64, 16, dtype=torch.int8)
    return npu_weight_quant_batchmatmul(torch.from_numpy(X), weight, torch.ones(16, dtype=torch.float16))


FRONT_ENDS = {
    "function": lambda: fm.weight_quant_matmul(X, W),
    "collective": lambda: fm.all_gather_matmul(X, X2, only_rank())[0],
    "layer": lambda: QuantLinear(W)(torch.from_numpy(X)),
    "graph": lambda: torch.compile(QuantLinear(W), backend="aot_eager", fullgraph=True)(torch.from_numpy(X)),
    "npu": npu,
    "aclnn": two_phases,
}


def no_compiler(*arguments):
    raise fm.CompileError("there is no compiler.")


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_front_end_follows_each_use_even_after_it_has_run(name, package, monkeypatch):
    call = FRONT_ENDS[name]
    assert (call() == 64).all() and (call() == 64).all()
    monkeypatch.setattr(sources, "compile", no_compiler)
    fm.use(package)
    assert (call() == 64).all() and (call() == 64).all()
    fm.use()
    with pytest.raises(RuntimeError if name == "graph" else fm.CompileError, match="there is no compiler"):
        call()


def test_what_no_package_has_is_compiled_with_the_database(package, tmp_path):
    op, tiling = fm.WeightQuantMatmul(200, 70, "float16", "int4", 32), Tiling(0, 3, 1, row_tiles=3, unroll=2)
    Database(tmp_path, create=True).add_choices([Choice(key_here(op, "cpu"), Override(1, tiling), 1.2)])
    fm.use(package, tmp_path)
    assert sources.kernel_for(op, "cpu", None).schedule.tilings == (tiling,)


def test_a_bad_source_is_named_and_changes_nothing(package, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "compile", no_compiler)
    fm.use(package)
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "choices.jsonl").touch()
    for given, message in [
        ([tmp_path / "absent"], "absent is neither an exported package nor a tuning database"),
        ([tmp_path / "a", tmp_path / "b"], "both tuning databases"),
        ([[package]], "a source is a list"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            fm.use(*given)
    assert (fm.weight_quant_matmul(X, W) == 64).all()


def test_a_package_serves_a_gpu(gpu, tmp_path, monkeypatch):
    fm.use(fm.export({"linear": LINEAR}, tmp_path / "on_gpu", "cuda:sm_80"))
    assert (fm.weight_quant_matmul(X, W) == 64).all()  # it has nothing for the CPU, so that is compiled
    monkeypatch.setattr(sources, "compile", no_compiler)
    assert (fm.weight_quant_matmul(torch.from_numpy(X).cuda(), W.to("cuda")) == 64).all()


@pytest.mark.thorough
def test_a_converted_model_runs_with_no_compiler_and_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained("dense")
    fm.convert("dense", "model.safetensors")
    assert CliRunner().invoke(cli.main, "compile model.safetensors -o my_kernels -t portable").exit_code == 0
    model, tokens = load_model("model.safetensors").requires_grad_(False), torch.arange(5)[None]
    torch.save(model(tokens).logits, "logits.pt")
    program = torch.export.export(model, (tokens,), {"use_cache": False, "return_dict": False})
    torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")
    code = """
        sys.modules["tvm"] = None
        import pytest, torch, fractalmm as fm
        from fractalmm.torch import load_model
        fm.use("my_kernels")
        fm.set_num_threads(1)
        model = load_model("model.safetensors")
        routes = [model, torch.compile(model, fullgraph=True, backend="aot_eager")]
        routes.append(torch._inductor.aoti_load_package("model.pt2"))
        with torch.no_grad():
            for route in routes:
                logits = route(torch.arange(5)[None], use_cache=False, return_dict=False)[0]
                torch.testing.assert_close(logits, torch.load("logits.pt"))
            with pytest.raises(fm.CompileError) as caught:
                model.half()(torch.arange(5)[None])
        print(fm.get_num_threads(), caught.value)
    """
    printed = run_python(code, env={**os.environ, "PATH": "", "XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert printed.startswith("1 no package in use has WeightQuantMatmul(k=32, n=32, x='float16'")
    assert f"`fractalmm compile OPS -o {tmp_path / 'my_kernels'} -t cpu`" in printed
