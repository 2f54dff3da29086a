"""Runs the benchmarks, and writes each one's rows to a JSON-lines file."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

RESULTS = Path("build/benchmarks")


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "[" + "  ".join(f"{name} {_shown(item)}" for name, item in value.items()) + "]"
    return (
        f"{value:.3g}"
        if isinstance(value, float) and value < 1000
        else str(round(value) if isinstance(value, float) else value)
    )


def _record(name: str, rows: Iterable[dict[str, Any]]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    distances = []
    with (RESULTS / f"{name}.jsonl").open("w") as file:
        for row in rows:
            print(json.dumps(row), file=file, flush=True)
            click.echo(_shown(row)[1:-1])
            distances += [row["of goal"]] if "of goal" in row else []
    if distances:
        click.echo(f"{name}: {sum(distance <= 1 for distance in distances)} of {len(distances)} cases meet the goal")


@click.group()
def main() -> None:
    """Run on a machine that is doing nothing else."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy only checks answers here, and its idle threads would spin


@main.command("weight-quant")
@click.option("--weight", "weights", multiple=True)
@click.option("--x", "x_types", multiple=True)
@click.option("--shape", "shapes", type=(int, int), multiple=True, metavar="K N")
@click.option("-m", "rows", type=int, multiple=True)
@click.option("--int8", is_flag=True, help="With activations='int8', against every peer.")
def weight_quant(weights: Any, x_types: Any, shapes: Any, rows: Any, int8: bool) -> None:
    """The weight-quantised matmul beside PyTorch, ONNX Runtime, OpenVINO and llama.cpp."""
    from . import weight_quant as suite

    cases = weights or suite.WEIGHTS, x_types or ["bfloat16"], shapes or suite.SHAPES, rows or suite.ROWS
    _record("weight_quant" + "_int8" * int8, suite.run(*cases, "int8" if int8 else None))


@main.command("all-gather")
@click.option("--mode", "modes", multiple=True, metavar="MODE:DTYPE")
@click.option("--shape", "shapes", type=(int, int), multiple=True, metavar="K N")
@click.option("-m", "rows", type=int, multiple=True)
def all_gather(modes: Any, shapes: Any, rows: Any) -> None:
    """AllGather + matmul beside MPI or Gloo followed by PyTorch."""
    from . import all_gather as suite

    _record("all_gather", suite.run(modes or suite.MODES, shapes or suite.SHAPES, rows or suite.ROWS))


@main.command("tensor-parallel")
def tensor_parallel() -> None:
    """Tiny collectives beside MPI followed by PyTorch, and an MLP on two ranks beside one."""
    from . import tensor_parallel as suite

    _record("tensor_parallel", suite.run())


@main.command()
def traffic() -> None:
    """The messages and bytes that a rank sends, on up to 64 ranks."""
    from . import traffic as suite

    _record("traffic", suite.run())


@main.command()
@click.option("--seed", default=209, show_default=True)
@click.option("--cases", default=120, show_default=True)
@click.option("--only", type=int, multiple=True, help="The number of a case to run alone.")
def sweep(seed: int, cases: int, only: tuple[int, ...]) -> None:
    """Random cases of every matmul, through every interface, beside their peers."""
    from . import sweep as suite

    _record("sweep" + "_part" * bool(only), suite.run(seed, cases, only))


@main.command()
def cliffs() -> None:
    """What one more row, an odd k or n, and the other orientation cost."""
    from . import cliffs as suite

    _record("cliffs", suite.run())


@main.command()
def values() -> None:
    """What tiny and NaN activations cost, and FP8 weights beside int8."""
    from . import values as suite

    _record("values", suite.run())


@main.command()
def epilogues() -> None:
    """Each built-in epilogue beside the plain matmul, and beside compiled PyTorch."""
    from . import epilogues as suite

    _record("epilogues", suite.run())


@main.command()
def gradient() -> None:
    """The gradient of x beside the forward matmul."""
    from . import gradient as suite

    _record("gradient", suite.run())


@main.command()
def experts() -> None:
    """A layer of experts beside a loop, and beside single matmuls."""
    from . import experts as suite

    _record("experts", suite.run())


@main.command()
def quantizers() -> None:
    """`quantize_x1`, beside NumPy and the memory's bandwidth."""
    from . import quantizers as suite

    _record("quantizers", suite.run())


@main.command()
@click.option("--shape", type=(int, int), default=(4096, 4096), show_default=True, metavar="K N")
@click.option("-m", "rows", type=int, multiple=True)
@click.option("--seconds", default=40.0, show_default=True, help="Of MetaSchedule's search, for each m.")
def relax(shape: tuple[int, int], rows: Any, seconds: float) -> None:
    """A library from the Relax pass, beside TVM's own schedules for the same dequantise and matmul."""
    from . import relax as suite

    _record("relax", suite.run(*shape, rows or suite.ROWS, seconds))


@main.command()
def estimates() -> None:
    """llvm-mca's cycles for the inner loops of AMX and Arm kernels."""
    from . import estimates as suite

    if suite.tool():
        _record("estimates", suite.run())
    else:
        click.echo("estimates is skipped: it needs llvm-mca-19 or later, from Debian's llvm-19.")


@main.command()
def balance() -> None:
    """How evenly 2 to 192 threads share a call, by counting its tasks."""
    from . import balance as suite

    _record("balance", suite.run())


@main.command()
def loading() -> None:
    """Quantising, packing, converting and loading, at two sizes."""
    from . import loading as suite

    _record("loading", suite.run())


@main.command("slow-link")
def slow_link() -> None:
    """How much of a slow transfer the fused call hides."""
    from . import slow_link as suite

    if reason := suite.missing():
        click.echo(f"slow-link is skipped: {reason}")
    else:
        _record("slow_link", suite.run())


@main.command()
def costs() -> None:
    """Compiling, tiny calls, exporting, importing, memory, and a busy neighbour."""
    from . import costs as suite

    _record("costs", suite.run())


@main.command()
@click.option("--cases", default=20, show_default=True)
@click.option("--seconds", default=60.0, show_default=True, help="For each case.")
def tuning(cases: int, seconds: float) -> None:
    """What tuning gains on the worst cases of the last sweep."""
    from . import tuning as suite

    _record("tuning", suite.run(RESULTS / "sweep.jsonl", cases, seconds))


@main.command("cold-start")
def cold_start() -> None:
    """From a new process to a model's first token."""
    from . import cold_start as suite

    _record("cold_start", suite.run())


@main.command()
def model() -> None:
    """A small language model, beside PyTorch in bfloat16 and torchao."""
    from . import model as suite

    _record("model", suite.run())


@main.command("whole-model")
@click.option("--shape", "shapes", multiple=True, type=click.Choice(["135M", "1B"]))
def whole_model(shapes: Any) -> None:
    """Llama models in PyTorch, beside llama.cpp."""
    from . import whole_model as suite

    _record("whole_model", suite.run(shapes or suite.SHAPES))


@main.command("gpu-bundle")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--small", is_flag=True, help="A few tiny cases, for trying the folder itself.")
def gpu_bundle(folder: Path, small: bool) -> None:
    """Pack the CUDA kernels with their checks and timings into FOLDER, which `python FOLDER` runs beside a GPU."""
    from .gpu.pack import pack

    if folder.exists():
        raise click.ClickException(f"{folder} exists. Remove it, or name another.")
    click.echo(f"wrote {folder}: {pack(folder, small) / 2**20:.1f} MiB")


@main.command("gpu-sass")
def gpu_sass() -> None:
    """What nvcc makes of the default Hopper kernels. It needs no GPU."""
    from .gpu.sass import rows

    _record("gpu_sass", rows())


@main.command("all")
def everything() -> None:
    """Each of the benchmarks, in a process of its own."""
    for name in [name for name in main.commands if name not in ("gpu-bundle", "gpu-sass", "all", "tables")]:
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
    subprocess.run([sys.executable, "-m", "benchmarks", "weight-quant", "--int8"], check=True)


@main.command()
def tables() -> None:
    """Rewrite the tables and charts of docs/benchmarks.md from the last results."""
    from .chart import draw_goals, draw_speed
    from .suites import SUITES
    from .tables import read_results, rewrite

    rewrite(Path("docs/benchmarks.md"), results := read_results(RESULTS))
    if "weight_quant" in results:
        draw_speed(results["weight_quant"], Path("docs/speed.svg"))
    if results.keys() >= SUITES.keys():
        draw_goals(results, Path("docs/goals.svg"))


if __name__ == "__main__":
    main()
