"""The `fractalmm` command."""

from typing import Any

import click

from .errors import ArgumentError, CompileError
from .formats.table import FLOATS
from .formats.weights import WEIGHT_TYPES


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ArgumentError, CompileError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(package_name="fractalmm")
def main() -> None:
    """A compiler for quantised and collective matmuls."""


@main.command()
@click.argument("source", required=False)
@click.option("--weight", type=click.Choice([*WEIGHT_TYPES, "mxfp4"]), default="int4", show_default=True)
@click.option("--x", "x_type", type=click.Choice(FLOATS), default="bfloat16", show_default=True)
def demo(source: str | None, weight: str, x_type: str) -> None:
    """Quantise, compile, check and time a built-in layer, or each layer shape of SOURCE.

    SOURCE is a safetensors file, a folder of them, or a model's name on Hugging Face.
    """
    from .demo import ROWS, run

    for row in run(source, weight, x_type):
        if row["m"] == ROWS[0]:
            click.echo(f"{row['layer']}: k={row['k']}, n={row['n']}, {weight} weight, {x_type} x")
            click.echo(f"  ready for {row['target']} in {row['compile_seconds']:.2f} s; it matches the reference")
        ours, theirs = 1e3 * row["seconds"], 1e3 * row["numpy_seconds"]
        click.echo(f"  m={row['m']:<4} {ours:8.3f} ms   dense float32 NumPy {theirs:8.3f} ms   {theirs / ours:5.1f}x")
