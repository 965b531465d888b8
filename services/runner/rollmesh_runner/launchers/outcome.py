"""From what an agent left behind to its result, in the same way on every launcher."""

import json

from rollmesh import limits
from rollmesh.json_types import Json
from rollmesh.runtime.processes import describe_exit
from rollmesh_runner.launchers.base import AgentResult, agent_failure


def printed(text: str) -> Json:
    """The answer of a command."""
    return {"output": text.rstrip("\r\n")}


def returned(text: str) -> Json:
    """The answer of a Python function, as `rollmesh.entry` writes it: its `output`, or the `error` that it raised."""
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError, RecursionError):
        return {"error": "the agent's result could not be read"}


def result_of(answer: Json, status: int, log: str) -> AgentResult:
    if "error" in answer:
        return AgentResult(agent_failure("exception", str(answer["error"])), log=log)
    if status:
        last_line = log.strip().rpartition("\n")[2]
        error = f"the agent {describe_exit(status)}" + (f": {last_line}" if last_line else "")
        return AgentResult(agent_failure("exit_status", error), log=log)
    return AgentResult(output_json=json.dumps(answer["output"]) if "output" in answer else "", log=log)


def output_too_large(log: str) -> AgentResult:
    return AgentResult(agent_failure("output_too_large", f"the output is over {limits.OUTPUT_BYTES:,} bytes"), log=log)
