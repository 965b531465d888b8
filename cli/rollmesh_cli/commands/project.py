"""`init`, `validate` and `env`."""

import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from rollmesh.errors import UsageError
from rollmesh_cli.commands.arguments import AsJson, Overrides, Project
from rollmesh_cli.output.terminal import counted, print_json, say, table

# A file of this name in the package would keep its neighbours out of the wheel.
_RENAMED = {"gitignore": ".gitignore"}

app = typer.Typer()


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")]) -> None:
    """Write a small project that trains as it is."""

    say(f"Wrote {', '.join(scaffold(folder))} in {folder}. Next:\n")
    say("\n".join(f"  rollmesh {command} {shlex.quote(str(folder))}" for command in ("validate", "train")))


@app.command()
def validate(project: Project, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check a project's config, data, agent, grader and tools, and try a rollout, with no model."""
    from rollmesh_cli.checks.project import validate as check_project

    findings = check_project(project, overrides or [])
    if as_json:
        print_json(vars(findings))
    else:
        say("\n".join(f"ok  {line}" for line in findings.passed))
    if problems := findings.problems:
        count = counted(len(problems), "problem")
        raise UsageError("\n".join([count, *(f"- {problem}" for problem in problems)]))


@app.command()
def env(as_json: AsJson = False) -> None:
    """Print versions, GPUs, Envoy, the sandbox and any known problem, for a bug report."""
    from rollmesh_cli.checks.machine import environment

    found = environment()
    if as_json:
        print_json(found)
        return
    warnings, packages = found.pop("warnings"), found.pop("packages")
    found["gpus"] = "; ".join(found["gpus"]) or "none"
    say(table([*found.items(), *packages.items(), *(("warning", warning) for warning in warnings)]))


def scaffold(folder: Path) -> list[str]:
    """Write a working project, unless that would replace a file. Returns the files' names."""
    template = resources.files("rollmesh_cli").joinpath("template")
    files = {_RENAMED.get(file.name, file.name): file.read_bytes() for file in template.iterdir() if file.is_file()}
    # A repository that has these already is a fine place for a project.
    files = {
        name: data
        for name, data in files.items()
        if name not in (".gitignore", "README.md") or not (folder / name).exists()
    }
    if taken := sorted(name for name in files if (folder / name).exists()):
        raise UsageError(f"{folder} already has {', '.join(taken)}. Nothing was written; choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}") from None
    return sorted(files)
