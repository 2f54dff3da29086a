"""Layers and models that are shared among ranks."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from support import constant_weight, launch, thorough
from tiny_models import TASKS, logits_of, tiny_model

import fractalmm as fm
import fractalmm.torch as npu
from fractalmm.runtime.communicators.local import only_rank
from fractalmm.torch import (
    ColumnParallelLinear,
    QuantLinear,
    RowParallelLinear,
    load_model,
    parallelize,
    quantize_model,
)
from fractalmm.torch import layers as layer_module

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 1}


def values(*shape, seed=0):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))


def test_an_mlp_gathers_its_rows_and_scatters_them_again_eagerly_and_compiled():
    rng = np.random.default_rng(0)
    up, down = (fm.quantize(rng.standard_normal(shape), "int8") for shape in ((64, 96), (96, 64)))
    x, bias = torch.randn(6, 64), torch.randn(64)
    expected = QuantLinear(down, bias)(QuantLinear(up)(x, fm.epilogues.relu()), fm.epilogues.residual(x))

    def rank(comm):
        first = ColumnParallelLinear(up.shard(comm.rank, 2, 1), None, comm, gather_input=True)
        second = RowParallelLinear(down.shard(comm.rank, 2, 0), bias, comm, scatter=True)

        def mlp(rows):
            return second(first(rows, fm.epilogues.relu()), fm.epilogues.residual(rows))

        rows = x.chunk(2)[comm.rank]
        # Dynamo traces one frame at a time, and one compiled rank beside an eager one shows both.
        run = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager") if comm.rank else mlp
        y = run(rows)
        assert torch.equal(y, mlp(rows))
        return y

    torch.testing.assert_close(torch.cat(fm.run_local(2, rank)), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("fault", ["an infinity", "an epilogue", "a database", "a vendor's argument"])
def test_a_call_that_one_rank_cannot_make_leaves_the_later_ones_in_step(fault, tmp_path):
    w, dense = constant_weight("int8", 128, 16), torch.nn.Linear(64, 16, bias=False)
    torch.nn.init.constant_(dense.weight, 2)

    def rank(comm):
        own = w.shard(comm.rank, 2, 0)
        summing = RowParallelLinear(own, None, comm)
        gathering = npu.AllGatherLinear.from_linear(dense, comm, "int8")
        call = {
            "an infinity": lambda x, bad: gathering(x / 0 if bad else x),
            "an epilogue": lambda x, bad: summing(x, "silu" if bad else None),
            "a database": lambda x, bad: fm.matmul_all_reduce(x, own, comm, database=tmp_path / "no" if bad else None),
            "a vendor's argument": lambda x, bad: npu.npu_mm_all_reduce_base(
                x.half(), torch.ones(64, 16).half(), hcom=comm, reduce_op="max" if bad else "sum"
            ),
        }[fault]
        with pytest.raises(fm.ArgumentError, match=None if comm.rank else "rank 1 could not take part"):
            call(torch.ones(1, 64), comm.rank == 1)
        return call(torch.full((1, 64), 10.0), False).float()

    for y in fm.run_local(2, rank):
        torch.testing.assert_close(y, torch.full_like(y, 1280))


@torch.no_grad()
def test_a_compiled_rank_makes_the_calls_whose_results_it_does_not_use():
    rng, x = np.random.default_rng(0), torch.randn(1, 48)
    weights = [fm.quantize(rng.standard_normal((96, 64)), "int8") for _ in range(2)]

    def rank(comm):
        a, b = (RowParallelLinear(w.shard(comm.rank, 2, 0), None, comm) for w in weights)

        def second(x):
            return (a(x), b(x))[1]

        return (torch.compile(second, fullgraph=True, backend="aot_eager") if comm.rank else second)(x).detach()

    assert torch.equal(*fm.run_local(2, rank))


NPU_CALLS = {
    "plain": lambda r: ({"x1": values(2, 3, 64, seed=r).half(), "x2": values(64, 16, seed=r).half()}, 1),
    "weight-only": lambda r: (
        {
            "x1": values(2, 3, 64, seed=r).half(),
            "x2": values(16, 64, seed=r).char().T,
            "antiquant_scale": torch.full((16,), 2.0).half(),
        },
        2,
    ),
    "int8": lambda r: (
        {
            "x1": values(2, 3, 64, seed=r).char(),
            "x2": values(64, 16, seed=r).char(),
            "dequant_scale": torch.tensor([0.5]),
            "pertoken_scale": torch.full((6,), 4.0),
        },
        2,
    ),
}


@pytest.mark.parametrize("mode", [thorough("plain"), "weight-only", "int8"])
def test_npu_all_reduce_adds_every_ranks_bias_and_x3(mode):
    def given(rank):
        arguments, scale = NPU_CALLS[mode](rank)
        bias, x3 = values(16, seed=rank + 5), values(2, 3, 16, seed=rank + 9).half()
        part = arguments["x1"].float() @ arguments["x2"].float() * scale + bias * (scale if mode == "int8" else 1) + x3
        return arguments | {"bias": bias.int() if mode == "int8" else bias.half(), "x3": x3}, part

    for y in fm.run_local(2, lambda comm: npu.npu_mm_all_reduce_base(**given(comm.rank)[0], hcom=comm)):
        assert y.dtype == torch.float16 and torch.equal(y.float(), given(0)[1] + given(1)[1])


def test_npu_reduce_scatter():
    x, w = values(2, 6, 64).bfloat16(), values(2, 64, 16).bfloat16()
    found = fm.run_local(2, lambda comm: npu.npu_mm_reduce_scatter_base(x[comm.rank], w[comm.rank], comm, 2))
    assert torch.equal(torch.cat(found), (x.float() @ w.float()).sum(0).bfloat16())
    compiled = torch.compile(npu.npu_mm_reduce_scatter_base, fullgraph=True, backend="aot_eager")
    for hcom in ("", only_rank()):
        assert torch.equal(compiled(x[0], w[0], hcom, 1), (x[0].float() @ w[0].float()).bfloat16())
    with pytest.raises(fm.ArgumentError, match="world_size is 2, but the group has 1"):
        npu.npu_mm_reduce_scatter_base(x[0], w[0], None, 2)


def on_ranks(ranks, make):
    """Each rank's logits, and rank 0's report."""

    def rank(comm):
        model, report = make(comm)
        return logits_of(model), report

    logits, reports = zip(*fm.run_local(ranks, rank), strict=True)
    assert all(torch.equal(logits[0], each) for each in logits)
    return logits[0], reports[0]


def check_parallel(model, ranks):
    copies, expected = [copy.deepcopy(model) for _ in range(ranks)], logits_of(model)
    logits, report = on_ranks(ranks, lambda comm: (copies[comm.rank], parallelize(copies[comm.rank], comm)))
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    return copies[0], report


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama", **SIZES, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)


def test_a_model_gives_the_same_logits_from_half_the_weights(llama, tmp_path):
    quantize_model(model := copy.deepcopy(llama), "int4", 32)
    shared, report = check_parallel(model, 2)
    assert (len(report.sharded), report.gathering, report.whole) == (7, {}, ["model.embed_tokens"])
    assert (
        shared.model.layers[0].mlp.down_proj.in_features == 64
        and shared.lm_head.weight is shared.model.embed_tokens.weight
    )
    with pytest.raises(fm.ArgumentError, match="one rank's share"):
        shared.save_pretrained(tmp_path)
    with pytest.raises(fm.ArgumentError, match="one rank's share already"):
        parallelize(shared, None)
    with pytest.raises(fm.ArgumentError, match="Call quantize_model first"):
        parallelize(llama, None)


@pytest.mark.thorough
def test_a_fused_model_with_a_quantised_embedding_is_shared_and_stays_fused(llama):
    quantize_model(model := copy.deepcopy(llama), "int4", 32, quantize_tied=True)
    npu.fuse(model)
    shared, report = check_parallel(model, 2)
    assert report.whole == ["lm_head"] and shared.model.layers[0].mlp.forward.__self__.joints[0].widths == [64, 64]


def test_blocks_that_cannot_keep_their_columns_apart_gather_them(llama):
    quantize_model(model := copy.deepcopy(llama), "int4", 32, skip="k_proj")
    mlp = model.model.layers[0].mlp
    w = mlp.down_proj.quantized_weight()
    ordered = fm.QuantizedWeight(w.packed, w.scale, None, 32, np.random.default_rng(0).permutation(96))
    mlp.down_proj = QuantLinear(ordered, mlp.down_proj.bias)
    assert list(check_parallel(model, 2)[1].gathering.values()) == [
        "one of its layers is not quantised",
        "the weight is act-order, so each group holds rows from all of k",
    ]


def test_a_shared_model_grows_generates_and_notices_other_tokens(llama):
    quantize_model(model := copy.deepcopy(llama), "int4", 32)
    copies, tokens = [copy.deepcopy(model) for _ in range(2)], torch.arange(5, 13)[None]
    options = {"max_new_tokens": 2, "cache_implementation": "static", "prefill_chunk_size": 4}

    def rank(comm):
        parallelize(own := copies[comm.rank], comm)
        generated = own.generate(tokens, **options)
        own.set_input_embeddings(torch.nn.Embedding.from_pretrained(torch.ones(100, SIZES["hidden_size"])))
        own.lm_head.weight = own.get_input_embeddings().weight
        assert logits_of(own).shape[-1] == 100
        with pytest.raises(fm.MismatchError, match="input_ids"):
            own(tokens + comm.rank)
        return generated

    assert all(torch.equal(each, model.generate(tokens, **options)) for each in fm.run_local(2, rank))


@pytest.mark.thorough
def test_norms_by_head_and_dora_keep_what_they_need_whole():
    quantize_model(cohere := tiny_model("cohere", **SIZES, use_qk_norm=True), "int4", 32)
    assert list(check_parallel(cohere, 2)[1].gathering.values()) == ["it has a parameter with a row for each head"]
    dora = peft.get_peft_model(cohere, peft.LoraConfig(target_modules=["up_proj"], use_dora=True)).eval()
    assert "model.layers.0.mlp.up_proj.base_layer" in check_parallel(dora, 2)[1].whole


def test_a_plan_is_not_trusted_where_columns_depend_on_each_other(llama):
    """Gemma 3n's plan cuts an MLP that takes the mean of its columns."""
    quantize_model(model := copy.deepcopy(llama), "int4", 32)
    model.model.layers[0].mlp.act_fn = torch.nn.Softmax(-1)
    assert check_parallel(model, 2)[1].gathering == {"model.layers.0.mlp": "its columns depend on each other"}


def test_each_rank_loads_only_its_share_and_all_hear_of_damage(llama, tmp_path, monkeypatch):
    llama.save_pretrained(tmp_path / "dense")
    fm.convert(tmp_path / "dense", path := tmp_path / "model.safetensors", "int4", 32)
    expected, whole = (
        logits_of(alone := load_model(path)),
        sum(m.packed.nbytes for m in alone.modules() if hasattr(m, "packed")),
    )
    copied, own = [], layer_module._own
    monkeypatch.setattr(layer_module, "_own", lambda array: copied.append(array) or own(array))
    logits, report = on_ranks(2, lambda comm: (model := load_model(path, comm=comm), model.parallel_report))
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    assert len(report.sharded) == 7 and sum(a.nbytes for a in copied if a is not None and a.dtype == np.uint8) == whole
    (damaged := tmp_path / "damaged.safetensors").write_bytes(path.read_bytes()[:-1] + b"?")

    def rank(paths, comm):
        with pytest.raises((fm.FormatError, fm.CollectiveError), match="checksum"):
            load_model(paths[comm.rank], comm=comm)

    for paths in ([damaged, damaged], [path, damaged], [damaged, path]):  # each machine may have its own copy
        fm.run_local(2, partial(rank, paths))


@pytest.mark.thorough
@pytest.mark.usefixtures("hub")
def test_smollm2_says_the_same_on_three_ranks_as_alone(tmp_path):
    """Its groups of 128 do not end where the ranks' heads do."""
    from huggingface_hub import snapshot_download

    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    fm.convert(source, path := tmp_path / "model.safetensors", "int8", 128)
    program = Path(__file__).with_name("parallel_model.py")
    alone = subprocess.run([sys.executable, program, "alone", path], capture_output=True, text=True, check=True).stdout
    assert "blue" in alone
    for launcher in ("mpiexec", "torchrun"):
        job = launch(launcher, 3, program, launcher, path)
        assert job.stdout == 3 * alone, job.stderr


@pytest.mark.every_architecture
@pytest.mark.parametrize("name", TASKS["causal"])
def test_every_architecture_that_has_a_plan(name):
    try:
        model = tiny_model(name)
        assert logits_of(model).isfinite().all()
    except Exception as error:
        pytest.skip(f"{name} does not run dense at this size: {type(error).__name__}")
    if not any("wise" in style for key, style in (model.tp_plan or {}).items() if "layer" in key):
        pytest.skip(f"{name} has no plan for its layers")
    quantize_model(model, "int8")
    check_parallel(model, 2)
