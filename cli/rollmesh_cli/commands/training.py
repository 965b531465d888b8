"""`train` and `eval`."""

from pathlib import Path
from typing import Annotated

import typer

from rollmesh.errors import UsageError
from rollmesh_cli.commands.arguments import AsJson, Overrides, Project

app = typer.Typer()


@app.command()
def train(
    project: Project,
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run folder's last checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the run folder.")] = False,
) -> None:
    """Train a project's agent, with the whole mesh on this machine."""
    from rollmesh.config import load_config
    from rollmesh_cli.local_run import training

    if resume and overwrite:
        raise UsageError("give --resume or --overwrite, not both")
    raise typer.Exit(training.train(load_config(project, overrides or []), resume, overwrite))


@app.command("eval")
def evaluate(
    project: Project,
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only each set's first N tasks.", metavar="N")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Run each task N times.", metavar="N")] = None,
    log: Annotated[Path | None, typer.Option(help="Write a JSONL file for each rollout here.", metavar="DIR")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a project's agent on its validation sets, in a new run folder."""
    from rollmesh.config import load_config
    from rollmesh_cli.local_run import evaluation

    flags = [f"eval.{key}={value}" for key, value in (("limit", limit), ("samples", samples)) if value]
    raise typer.Exit(evaluation.evaluate(load_config(project, [*(overrides or []), *flags]), as_json, log))
