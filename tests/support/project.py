"""Small projects on disk, and the real `rollmesh` command run on them."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import yaml

ROLLMESH = str(Path(sys.executable).with_name("rollmesh"))

# Agents that use the standard library alone start quickly. `from sdk import chat, post` works in every project.
SDK = """
import json, os, urllib.request

def request(url, body):
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)

def chat(text, **options):
    body = {"model": "policy", "messages": [{"role": "user", "content": text}], "max_tokens": 8, **options}
    return request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)["choices"][0]["message"]["content"]

def post(event_type, data):
    return request(os.environ["ROLLMESH_EVENT_URL"], {"event_type": event_type, "data": data})
"""
AGENT = """
from sdk import chat

def run(task):
    return chat(task["question"])
"""
GRADER = """
def score(task, output):
    return sum(map(ord, output)) % 7 / 7
"""
SETTINGS = {
    "model": {"name": "none"},
    "agent": {"entry": "agent:run"},
    "grader": {"entry": "grader:score"},
    "data": {"train": "train.jsonl", "val": {"held_out": "val.jsonl"}, "hidden": ["answer"]},
    "train": {"steps": 2, "tasks_per_step": 2, "group_size": 2},
    "inference": {"engine": "dummy"},
    "learner": {"backend": "dummy"},
    "run": {"dir": "runs/test"},
}


class Project:
    """A project in a folder. Each keyword replaces a whole section of SETTINGS, and None removes it."""

    def __init__(self, folder, agent_code=AGENT, grader_code=GRADER, train_tasks=8, val_tasks=2, **sections):
        self.folder = Path(folder)
        self.run = self.folder / "runs" / "test"
        self._mark = uuid.uuid4().hex
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {name: section for name, section in (SETTINGS | sections).items() if section is not None}
        self.write("rollmesh.yaml", yaml.safe_dump(settings))
        for name, code in {"sdk.py": SDK, "agent.py": agent_code, "grader.py": grader_code}.items():
            self.write(name, textwrap.dedent(code))
        for name, count in {"train": train_tasks, "val": val_tasks}.items():
            rows = [{"n": n, "question": f"{name} question {n}", "answer": f"secret-{name}-{n}"} for n in range(count)]
            self.write(f"{name}.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))

    def write(self, name, text):
        (self.folder / name).write_text(text)

    @property
    def env(self):
        return os.environ | {"TEST_PROJECT_MARK": self._mark, "XDG_CONFIG_HOME": str(self.folder / ".config")}

    def rollmesh(self, *arguments, status=0, env=None):
        """Run a command to its end, and check its exit status."""
        command = [ROLLMESH, *map(str, arguments)]
        done = subprocess.run(command, env=self.env | (env or {}), capture_output=True, text=True, timeout=400)
        assert done.returncode == status, done.stdout + done.stderr + self.logs()
        return done

    def train(self, *arguments, **options):
        return self.rollmesh("train", self.folder, *arguments, **options)

    def json(self, *arguments):
        return json.loads(self.rollmesh(*arguments, "--json").stdout)

    @contextlib.contextmanager
    def training(self, *arguments, env=None):
        """`rollmesh train` in the background, in a session of its own. What it prints is in `self.printed`."""
        command, env = [ROLLMESH, "train", str(self.folder), *arguments], self.env | (env or {})
        with (self.folder / "printed.txt").open("w") as output:
            process = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    @property
    def printed(self):
        return (self.folder / "printed.txt").read_text()

    def metrics(self):
        file = self.run / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def summary(self):
        return json.loads((self.run / "summary.json").read_text())

    def logs(self):
        return "".join(f"\n--- {log.name}\n{log.read_text()[-3000:]}" for log in self.folder.glob("runs/*/logs/*.log"))

    def processes(self):
        """Every live process that this project's commands have started, however it has detached itself."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT_MARK") == self._mark:
                    found.append(process)
        return found

    def service(self, name):
        """The process of `scheduler`, `gateway`, `learner`, `runner`, `sidecar` or `envoy`, or None."""
        starts = {"sidecar": "-P -m rollmesh_sidecar", "envoy": "--config-path"}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if " ".join(process.cmdline()[1:]).startswith(starts.get(name, f"-P -m rollmesh_cli {name}")):
                    return process
        return None


def wait_until(condition, what="the condition", timeout=180):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value
