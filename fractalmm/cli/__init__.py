"""The `fractalmm` command."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import click

from .. import __version__, checks, tuning, verification
from ..checkpoints.convert import convert
from ..errors import ArgumentError, CollectiveError, CompileError, DeviceError
from ..formats.packing import Packed
from ..formats.table import FLOATS
from ..formats.weight_files import load_weights, version_of
from ..formats.weights import WEIGHT_TYPES, QuantizedWeight
from ..packaging import cache as library_cache
from ..packaging.compiler import STAGES, compile
from ..packaging.export import export
from ..packaging.host import is_gpu, this_machine
from ..packaging.package import operator_from, read_manifest
from ..packaging.sources import load
from ..runtime.communicators.launchers import launched
from ..tuning.progress import progress_bar
from .operator_files import read_operators

_EXISTING = click.Path(exists=True, path_type=Path)
_database_option = click.option("-d", "--database", type=_EXISTING, help="A folder that `tune` has written.")
_activations_option = click.option(
    "--activations", type=click.Choice(["int8"]), help="Let the layers of a converted checkpoint round x."
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ArgumentError, CollectiveError, CompileError, DeviceError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error


def _report(as_json: bool, result: Any, lines: list[str]) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(lines))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """A compiler for quantised and collective matmuls."""


@main.command("compile")
@click.argument("operators", type=_EXISTING)
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, help="The package's folder.")
@click.option("-t", "--target", "targets", multiple=True, default=["cpu"], show_default=True, help="May be repeated.")
@click.option("--wheel", is_flag=True, help="Write a wheel beside the package too.")
@click.option("--wheel-version", default="0.1", show_default=True)
@_database_option
@_activations_option
@_json_option
def compile_command(
    operators: Path,
    output: Path,
    targets: list[str],
    wheel: bool,
    wheel_version: str,
    database: Path | None,
    activations: str | None,
    as_json: bool,
) -> None:
    """Compile the operators of a TOML file, or the layers of a converted checkpoint, into an importable package."""
    listed = read_operators(operators, activations)
    with progress_bar("compiling") as progress:
        written = export(listed, output, targets, database, wheel=wheel, version=wheel_version, progress=progress)
    _report(as_json, {"path": str(written), "operators": list(listed)}, [f"wrote {written}: {', '.join(listed)}"])


def _row_counts(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    return [click.INT(word, option, context) for text in texts for word in text.replace(",", " ").split()]


@main.command()
@click.argument("operators", type=_EXISTING)
@click.option("-t", "--target", default="cpu", show_default=True)
@click.option(
    "-m",
    "rows",
    multiple=True,
    default=[",".join(map(str, tuning.ROWS))],
    show_default=True,
    callback=_row_counts,
    help="The numbers of rows to tune at.",
)
@click.option("--seconds", default=60.0, show_default=True, help="For all the operators together.")
@click.option("-d", "--database", type=click.Path(path_type=Path), default="tuning", show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="[default: report.png in the database]")
@click.option("--comm", type=click.Choice(["mpi", "torch"]), help="Tune on the ranks of mpiexec or torchrun.")
@_activations_option
@_json_option
def tune(
    operators: Path,
    target: str,
    rows: list[int],
    seconds: float,
    database: Path,
    plot: Path | None,
    comm: str | None,
    activations: str | None,
    as_json: bool,
) -> None:
    """Search for faster schedules for the operators of a TOML file or a converted checkpoint.

    It goes on from what the database holds.
    """
    from ..tuning.picture import check_path, draw

    listed, plot = read_operators(operators, activations), check_path(plot or database / "report.png")
    with launched(comm) as (world, rank):
        reports = tuning.tune(listed, target, rows, seconds, database, comm=world)
    if rank == 0:
        draw(reports, plot)
        lines = [f"{name}: {report}\n" for name, report in reports.items()]
        result = {name: dataclasses.asdict(report) for name, report in reports.items()}
        _report(as_json, result, [*lines, f"wrote {database} and {plot}"])


@main.command("convert")
@click.argument("source")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The weight file.")
@click.option("--weight", type=click.Choice([*WEIGHT_TYPES, "mxfp4"]), help="For a dense checkpoint. [default: int4]")
@click.option("--group-size", type=int)
@click.option("--offset", is_flag=True, help="Give each group an offset.")
@click.option("--skip", multiple=True, help="A layer to leave dense, by its name or a pattern. May be repeated.")
@_json_option
def convert_command(
    source: str, output: Path, weight: str | None, group_size: int | None, offset: bool, skip: list[str], as_json: bool
) -> None:
    """Quantise or import a safetensors checkpoint: a file, a folder, or a model's name on Hugging Face."""
    report = convert(source, output, weight, group_size, offset=offset, skip=skip)
    _report(as_json, dataclasses.asdict(report), [f"wrote {output}: {report}"])


def _weight_summary(weight: Any) -> dict[str, Any]:
    if isinstance(weight, QuantizedWeight):
        return {**dict(weight.traits), "bytes": weight.nbytes}
    fields = {"dtype": str(weight.dtype), "shape": weight.shape}
    if isinstance(weight, Packed):
        return {**fields, "layout": weight.layout, "transposed": weight.transposed, "bytes": weight.data.nbytes}
    return {**fields, "bytes": weight.nbytes}


@main.command()
@click.argument("path", type=_EXISTING)
@_json_option
def inspect(path: Path, as_json: bool) -> None:
    """Say what an exported package or a weight file holds."""
    if path.is_dir():
        manifest = read_manifest(path)
        kind, version, held = "package", manifest["version"], "operators"
        items = {
            name: {"kind": record["kind"], **dataclasses.asdict(operator_from(record))}
            | {"targets": [variant["target"] for variant in record["variants"] + record["gpu_variants"]]}
            for name, record in manifest["operators"].items()
        }
    else:
        items = {name: _weight_summary(weight) for name, weight in load_weights(path).items()}
        kind, version, held = "weight file", version_of(path), "weights"
    lines = [
        f"  {name}: "
        + ", ".join(f"{key}={value}" for key, value in fields.items() if value is not None and value is not False)
        for name, fields in items.items()
    ]
    _report(
        as_json, {"kind": kind, "version": version, held: items}, [f"{path}: {kind}, format version {version}", *lines]
    )


@main.command()
@click.argument("operators", type=_EXISTING)
@click.argument("name", required=False)
@click.option("-s", "--stage", type=click.Choice(STAGES), default="tir", show_default=True)
@click.option("-t", "--target", default="cpu", show_default=True)
@_database_option
@_json_option
def show(operators: Path, name: str | None, stage: str, target: str, database: Path | None, as_json: bool) -> None:
    """Print the operator NAME of a TOML file at one stage of compilation. NAME may be left out if there is only one."""
    listed = read_operators(operators)
    name = checks.choice("NAME", next(iter(listed)) if name is None and len(listed) == 1 else name, tuple(listed))
    kernel = compile(listed[name], target, database)
    source = kernel.source(stage)
    _report(as_json, {"operator": name, "target": kernel.target, "stage": stage, "source": source}, [source])


@main.command()
@click.argument("source", type=_EXISTING, required=False)
@click.option(
    "-t",
    "--target",
    "targets",
    multiple=True,
    help="May be repeated; 'all' is each CPU target that runs here. [default: cpu]",
)
@_json_option
def check(source: Path | None, targets: list[str], as_json: bool) -> None:
    """Run kernels on this machine against the reference: a sample of every mode, or those of SOURCE.

    SOURCE is a TOML file of operators, or an exported package.
    """
    package = load(source) if source and source.is_dir() else None
    if package and targets:
        raise ArgumentError("--target is given, but a package picks its own. Drop it.")
    operators = package.operators if package else read_operators(source) if source else verification.SAMPLE_OPERATORS
    if "all" in targets:
        from ..targets import runnable

        targets = [cpu.name for cpu in runnable(this_machine().features)]
    if not source and any(map(is_gpu, targets)):
        operators = verification.GPU_SAMPLE_OPERATORS
    jobs = [(name, target) for target in targets or ["cpu"] for name in operators]
    results: list[dict[str, Any]] = []
    with progress_bar("checking") as progress:
        for name, target in jobs:
            progress(len(results), len(jobs))
            function: Any = getattr(package, name) if package else compile(operators[name], target)
            result: dict[str, Any] = {
                "operator": name,
                "target": package.targets[name] if package else function.target,
                "error": None,
            }
            try:
                verification.verify(operators[name], function, "cuda" if is_gpu(result["target"]) else None)
            except AssertionError as error:
                result["error"] = str(error)
            results.append(result)
    _report(
        as_json,
        results,
        [f"{r['operator']} on {r['target']}: {'WRONG: ' + r['error'] if r['error'] else 'ok'}" for r in results],
    )
    if any(result["error"] for result in results):
        raise click.ClickException("a kernel disagrees with the reference.")


@main.command()
@click.option("--clear", is_flag=True, help="Remove every entry.")
@_json_option
def cache(clear: bool, as_json: bool) -> None:
    """Say where compiled kernels are kept, and how much room they take."""
    if clear:
        library_cache.trim(0)
    sizes, folder, limit = (
        [status.st_size for _, status in library_cache.entries()],
        library_cache.folder(),
        library_cache.MAX_BYTES,
    )
    result = {"folder": str(folder), "entries": len(sizes), "bytes": sum(sizes), "limit": limit}
    _report(as_json, result, [f"{folder}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {limit >> 20} MiB"])


@main.command()
@click.argument("source", required=False)
@click.option("--weight", type=click.Choice([*WEIGHT_TYPES, "mxfp4"]), default="int4", show_default=True)
@click.option("--x", "x_type", type=click.Choice(FLOATS), default="bfloat16", show_default=True)
@_json_option
def demo(source: str | None, weight: str, x_type: str, as_json: bool) -> None:
    """Quantise, compile, check and time a built-in layer, or each layer shape of SOURCE.

    SOURCE is a safetensors file, a folder of them, or a model's name on Hugging Face.
    """
    from .demo import ROWS, run

    if as_json:
        _report(True, list(run(source, weight, x_type)), [])
        return
    for row in run(source, weight, x_type):
        if row["m"] == ROWS[0]:
            click.echo(f"{row['layer']}: k={row['k']}, n={row['n']}, {weight} weight, {x_type} x")
            click.echo(f"  ready for {row['target']} in {row['compile_seconds']:.2f} s; it matches the reference")
        ours, theirs = 1e3 * row["seconds"], 1e3 * row["numpy_seconds"]
        click.echo(f"  m={row['m']:<4} {ours:8.3f} ms   dense float32 NumPy {theirs:8.3f} ms   {theirs / ours:5.1f}x")
