"""One real run for all these tests. Its last step waits until a test asks for the finished run."""

import contextlib
import importlib.util
import json

import pytest

from tests.observability.relay import relay
from tests.support.project import Project, wait_until

AGENT = """
import os, pathlib, secrets, time
from sdk import chat, post, request

def run(task):
    while task["n"] >= 10 and not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.1)
    if task["n"] == 3:
        raise ValueError("<img src=x onerror=alert(1)> \\x1b[2J broke")
    start = time.time_ns()
    reply = chat(task["question"] + " <script>document.title = 'owned'</script> \\x1b[31m")
    post("note", {name: value for name, value in os.environ.items() if name.startswith(("OTEL_", "WANDB_"))})
    span = {"traceId": secrets.token_hex(16), "spanId": secrets.token_hex(8), "name": "think",
            "startTimeUnixNano": start, "endTimeUnixNano": time.time_ns()}
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "gateway"}}]}
    body = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]}
    request(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces", body)
    return {"reply": reply, "number": int(os.environ["ROLLMESH_ROLLOUT_ID"][-1])}
"""
GRADER = """
def score(task, output):
    return 0.25 if task["n"] == 4 else float(output["number"] == task["n"] % 2)
"""


class SharedRun(Project):
    def __init__(self, folder, collector):
        wandb = {"project": "tests", "conversations": 2} if importlib.util.find_spec("wandb") else None
        train = {"steps": 6, "tasks_per_step": 2, "group_size": 2, "shuffle": False}
        super().__init__(folder, AGENT, GRADER, 12, train=train, runner={"sandbox": "none"}, wandb=wandb)
        self.collector = collector
        self.stack = contextlib.ExitStack()
        self._process = None

    def hold(self):
        if not self._process or self._process.poll() is not None:
            (self.folder / "go").unlink(missing_ok=True)
            (self.run / "metrics.jsonl").unlink(missing_ok=True)
            self.collector.spans.clear()
            self._process = self.stack.enter_context(self.training("--overwrite", env=self._monitoring()))
            wait_until(lambda: len(self.metrics()) == 5 or self._process.poll() is not None, "five steps")
            assert self._process.poll() is None, self.printed + self.logs()
        return self

    def finish(self):
        if not self._process:
            self.hold()
        self.write("go", "")
        assert self._process.wait() == 0, self.printed + self.logs()
        return self

    def metrics_address(self, service):
        return json.loads((self.run / "prometheus" / f"{service}.json").read_text())[0]["targets"][0]

    def _monitoring(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.collector.url,
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{self.collector.url}/v1/traces",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-collector-key=collector-secret",
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
            "WANDB_MODE": "offline",
            "WANDB_API_KEY": "wandb-secret".ljust(40, "0"),
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{kind}_DIR": str(self.folder / ".wandb") for kind in ("CONFIG", "CACHE", "DATA")},
        }


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    with relay() as collector:
        run = SharedRun(tmp_path_factory.mktemp("observed"), collector)
        with run.stack:
            yield run


@pytest.fixture
def live(shared):
    return shared.hold()


@pytest.fixture
def finished(shared):
    return shared.finish()
