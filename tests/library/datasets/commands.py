import json
import subprocess
import sys

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


def rollmesh(*arguments, **settings):
    """Run a command that must succeed. In a setting's name, `__` stands for a dot."""
    overrides = [f"{key.replace('__', '.')}={json.dumps(value, default=str)}" for key, value in settings.items()]
    command = [sys.executable, "-m", "rollmesh_cli", *arguments, *overrides]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def scripted(*replies):
    """The settings under which the model says these things, one for each turn."""
    return {"inference__engine": "dummy", "learner__backend": "dummy", "inference__dummy__replies": replies}


def write_tasks(file, tasks):
    file.write_text("".join(f"{json.dumps(task)}\n" for task in tasks))
    return file
