"""How each coding agent is started: unmodified, with no questions asked, and with its telemetry and updates off."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

PROGRAMS = {"claude-code": "claude", "codex": "codex", "mini-swe-agent": "mini"}
TERMINAL_MODULE = "rollmesh.executor.terminal_agent"


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)
    reads_stdin: bool = True
    """Whether the instruction goes there, where it is sure to be taken for no option."""


def invocation(
    harness: str, instruction: str, mesh: Mapping[str, str], work: str, context_length: int | None
) -> Invocation:
    """`work` is a folder for the harness's own files, so that they stay out of the workspace."""
    if harness == "claude-code":
        return _claude_code(work)
    if harness == "codex":
        return _codex(mesh["OPENAI_BASE_URL"], work, context_length)
    return _mini_swe_agent(instruction, work) if harness == "mini-swe-agent" else Invocation([])


def _claude_code(work: str) -> Invocation:
    off = (
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "DISABLE_TELEMETRY",
        "DISABLE_AUTOUPDATER",
        "DISABLE_ERROR_REPORTING",
    )
    # Its WebSearch is the provider's work, which the policy would be asked to make up.
    # Only with IS_SANDBOX does it let root skip the questions.
    env = dict.fromkeys([*off, "IS_SANDBOX"], "1") | {"CLAUDE_CONFIG_DIR": f"{work}/.claude"}
    return Invocation(["--print", "--dangerously-skip-permissions", "--disallowedTools", "WebSearch"], env)


def _codex(base_url: str, work: str, context_length: int | None) -> Invocation:
    settings: dict[str, object] = {
        # Its built-in provider takes no address from the environment.
        "model_provider": "rollmesh",
        "model_providers.rollmesh.name": "Rollmesh",
        "model_providers.rollmesh.base_url": base_url,
        "model_providers.rollmesh.env_key": "OPENAI_API_KEY",
        "model_providers.rollmesh.wire_api": "responses",
        "approval_policy": "never",
        "analytics.enabled": False,
        "feedback.enabled": False,
        "check_for_update_on_startup": False,
        "otel.metrics_exporter": "none",
    }
    # It gives up on a full context, unless it has summarised the conversation in time.
    settings |= {"model_auto_compact_token_limit": context_length * 3 // 4} if context_length else {}
    options = [word for key, value in settings.items() for word in ("--config", f"{key}={json.dumps(value)}")]
    # Its own sandbox cannot be made inside ours.
    arguments = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", *options, "-"]
    return Invocation(arguments, {"CODEX_HOME": f"{work}/.codex"})


def _mini_swe_agent(instruction: str, work: str) -> Invocation:
    env = {
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "MSWEA_GLOBAL_CONFIG_DIR": f"{work}/.mini-swe-agent",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    arguments = ["--yolo", "--exit-immediately", "--model", "openai/policy", f"--task={instruction}"]
    return Invocation(arguments, env, reads_stdin=False)
