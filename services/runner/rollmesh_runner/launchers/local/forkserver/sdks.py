"""Has the model SDKs do, once in the fork server, the work that they put off until their first request."""

import importlib
import sys
from typing import Any

_TRANSPORTS = ["httpcore2", "httpcore", "anyio._backends._asyncio", "encodings.idna"]
LAZY_PARTS = {
    "openai": ["openai.resources.chat", "openai.resources.responses", *_TRANSPORTS],
    "anthropic": ["anthropic.resources.messages", *_TRANSPORTS],
}

_SCHEMA = {"type": "object", "properties": {}}
_CALL = {"id": "a", "type": "function", "function": {"name": "a", "arguments": "{}"}}
_USE = {"type": "tool_use", "id": "a", "name": "a", "input": {}}
_TEXT = {"type": "text", "text": "a"}


def rehearse(name: str) -> None:
    """Make one request that never leaves the process. It fills the SDK's caches of types, and nothing else stays."""
    sdk: Any = sys.modules[name]
    if name == "openai":
        message = {"role": "assistant", "content": "a", "tool_calls": [_CALL]}
        reply = {"choices": [{"finish_reason": "stop", "message": message}], "usage": {"total_tokens": 1}}
        turns = [{"role": "system", "content": "a"}, {"role": "user", "content": [_TEXT]}, message]
        with _client(sdk, sdk.OpenAI, reply) as client:
            client.chat.completions.create(
                model="a",
                messages=[*turns, {"role": "tool", "tool_call_id": "a", "content": "a"}],
                tools=[{"type": "function", "function": {"name": "a", "parameters": _SCHEMA}}],
            )
    else:
        reply = {"content": [_TEXT, _USE], "stop_reason": "end_turn", "usage": {"input_tokens": 1}}
        with _client(sdk, sdk.Anthropic, reply) as client:
            client.messages.create(
                model="a",
                max_tokens=1,
                messages=[{"role": "user", "content": "a"}, {"role": "assistant", "content": [_TEXT, _USE]}],
                tools=[{"name": "a", "input_schema": _SCHEMA}],
            )


def _client(sdk: Any, kind: Any, reply: dict[str, Any]) -> Any:
    http = importlib.import_module(sdk.DefaultHttpxClient.__base__.__module__.partition(".")[0])
    transport = http.MockTransport(lambda _: http.Response(200, json=reply))
    return kind(api_key="a", base_url="http://127.0.0.1", http_client=http.Client(transport=transport))
