"""The environment variables that an agent is given."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2

from rollmesh.errors import UsageError
from rollmesh.rpc.credentials import AttemptClaims
from rollmesh_sidecar.settings import EVENT_PATH, ROLLOUTS_PATH


def mesh_variables(url: str, key: str, claims: AttemptClaims, task_file: str) -> dict[str, str]:
    """What tells an agent where its sidecar is, and which rollout it is."""
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": key,
        "ROLLMESH_ROLLOUT_ID": claims.rollout_id,
        "ROLLMESH_TASK_FILE": task_file,
        "ROLLMESH_EVENT_URL": f"{url}{EVENT_PATH}",
        "TRACEPARENT": claims.traceparent,
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-api-key={key}",
        "AGL_OPENAI_BASE_URL": f"{url}/mode/{claims.mode}/openai/v1",
        # Agents take their rollout's address from this one.
        "AGL_EVENT_URL": f"{url}{ROLLOUTS_PATH}{claims.rollout_id}/attempt/{claims.number}{EVENT_PATH}",
        "AGL_KEY": key,
    }


class _Jinja(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # A task's field may be called `items` or `values`.
        return self.getitem(obj, attribute)


def _as_text(value: Any) -> Any:
    return value if isinstance(value, str | jinja2.Undefined) else json.dumps(value, ensure_ascii=False)


class EnvTemplates:
    """`agent.env`. A task is only ever data to these templates, never a template itself."""

    def __init__(self, env: Mapping[str, str]) -> None:
        jinja = _Jinja(undefined=jinja2.StrictUndefined, finalize=_as_text, keep_trailing_newline=True)
        self._templates = {}
        for name, text in env.items():
            try:
                self._templates[name] = jinja.from_string(text)
            except jinja2.TemplateSyntaxError as error:
                raise UsageError(f"agent.env.{name}: not a valid template ({error.message})") from None
        self.constant = {name: text for name, text in env.items() if "{" not in text}

    def render(self, task: Mapping[str, Any]) -> dict[str, str]:
        rendered = {}
        for name, template in self._templates.items():
            try:
                rendered[name] = template.render(task=task)
            except Exception as error:
                fields = ", ".join(task) or "none"
                raise UsageError(f"agent.env.{name}: {error}. The fields that the agent may see: {fields}") from None
            if "\0" in rendered[name]:
                raise UsageError(f"agent.env.{name}: the value holds a NUL character, which no variable can")
        return rendered
