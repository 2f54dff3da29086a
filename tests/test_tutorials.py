import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import launch, python_command, readme_examples, run_python, thorough

ROOT = Path(__file__).parents[1]


def output_of(name, *arguments):
    """A tutorial that does not import PyTorch runs without it."""
    script = ROOT / "tutorials" / name
    alone = python_command("import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')")
    command = [sys.executable] if "import torch" in script.read_text() else alone
    done = subprocess.run([*command, script, *arguments], capture_output=True, text=True, timeout=560)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_layer():
    exec(readme_examples()[0], names := {})
    assert names["y"].shape == (16, 4096)


def test_the_readmes_tuning_and_export(tmp_path):
    example = (
        readme_examples()[2].replace("seconds=30", "seconds=1").replace('"my_kernels", ', '"my_kernels", "portable", ')
    )
    assert run_python(f"{example}print(y.shape, *operators)", cwd=tmp_path) == "(16, 512) weight_quant_matmul_1024x512"


def test_first_kernel():
    assert "kernel.source('asm') has" in output_of("first_kernel.py")


@pytest.mark.parametrize("launcher", [None, thorough("mpiexec"), thorough("torchrun")])
def test_tensor_parallel(launcher):
    if launcher:
        job = launch(launcher, 4, ROOT / "tutorials" / "tensor_parallel.py")
        assert job.returncode == 0, job.stderr
    output = job.stdout if launcher else output_of("tensor_parallel.py")
    assert sorted(re.findall(r"rank (\d) of 4: y is bfloat16 \(64, 512\)", output)) == list("0123")


def test_ahead_of_time(tmp_path):
    output = output_of("ahead_of_time.py", tmp_path)
    assert "Python: 4096, from the" in output and "C: 56832 of 56832" in output


def test_tuning(tmp_path):
    output = output_of("tuning.py", tmp_path, "6")
    assert int(re.search(r"(\d+) of them from earlier runs, 0 failed", output)[1]) >= 4 and "exported" in output


def test_porting():
    assert "aclnn: 161002, scale has shape (8, 64)" in output_of("porting.py")


@pytest.mark.usefixtures("hub")
def test_the_readmes_model():
    exec(readme_examples()[1], names := {})
    assert len(names["model"].quantization_report.quantized) == 30 * 7


@pytest.mark.usefixtures("hub")
def test_language_model(tmp_path):
    output = output_of("language_model.py", tmp_path, "1")
    assert re.search(r"^SmolLM2: .*Paris.*\nthe compiler was loaded: False", output, re.MULTILINE), output


@pytest.mark.thorough
@pytest.mark.usefixtures("hub")
def test_a_real_t5_in_int8_is_saved_and_still_answers(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    from fractalmm.torch import FractalConfig

    name, question = "google/flan-t5-small", "Anna lives in Berlin, and Tom lives in Rome. Where does Anna live?"
    AutoModelForSeq2SeqLM.from_pretrained(name, quantization_config=FractalConfig("int8")).save_pretrained(tmp_path)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(name)
    assert "Berlin" in tokenizer.decode(model.generate(**tokenizer(question, return_tensors="pt"), max_new_tokens=8)[0])


def test_fused_mlp(tmp_path):
    output = output_of("fused_mlp.py", tmp_path, "1")
    assert "a0 + 0.5 * t0 of ('element float32',)" in output and output.count("call_dps_packed") == 2
    assert float(re.search(r"within (\S+) of PyTorch", output)[1]) < 1e-3
