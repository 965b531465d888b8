"""Requests to a provider of OpenAI's API, repeated as providers ask.

Not through the `openai` SDK, which repeats a 429 for spent credit, shows every provider OPENAI_ORG_ID and the like, and
fails on an empty keep-alive event. Undoing that takes as much code as this, and needs its version 3, which the agent
would then get too, since the two often share an environment.
"""

import asyncio
import email.utils
import math
import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import orjson

from rollmesh.config.model import HostedConfig
from rollmesh.errors import RollmeshError, UsageError, describe
from rollmesh.json_types import Json
from rollmesh.limits import REQUEST_BYTES
from rollmesh_gateway.engines.base import Working
from rollmesh_gateway.http.errors import ApiError, MeshFaultError

_FIRST_WAIT, _LONGEST_BACKOFF, _LONGEST_WAIT = 0.5, 16.0, 120.0
_CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)
# These come with status 429, as a rate limit does, but waiting does not help.
_NO_CREDIT = {
    "insufficient_quota",
    "billing_not_active",
    "credit_balance_exhausted",
    "api_key_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
}


class _PassingError(Exception):
    """The same request may work later."""

    def __init__(self, message: str, status: int, wait: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.wait = wait


class Provider:
    def __init__(self, settings: HostedConfig, key_path: str) -> None:
        """`key_path` is where the settings are in the config."""
        self.base_url = settings.base_url.rstrip("/")
        self._settings = settings
        self._key_path = key_path
        self._key = os.environ.get(settings.api_key_env, "").strip() if settings.api_key_env else ""
        if settings.api_key_env and not self._key:
            raise UsageError(
                f"{key_path}.api_key_env: the variable {settings.api_key_env} is not set. "
                "Put the provider's key in it, or set this to null if the provider needs none."
            )
        self._session = aiohttp.ClientSession(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=settings.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=REQUEST_BYTES,
            trust_env=True,
        )

    async def close(self) -> None:
        await self._session.close()

    async def post(self, path: str, body: Json, working: Working) -> Json:
        async with self._response(path, body, working, whole=True) as response:
            return self._checked(await response.read())

    async def stream(self, path: str, body: Json, working: Working) -> AsyncGenerator[Json, None]:
        """A request is not repeated once its stream has begun."""
        async with self._response(path, body, working, whole=False) as response:
            async for line in response.content:
                if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                    if data == b"[DONE]":
                        return
                    yield self._checked(data)

    def fault(self, message: str, status: int = 502) -> MeshFaultError:
        return MeshFaultError(self._without_key(f"The provider of {self._key_path} failed: {message}"), status=status)

    @asynccontextmanager
    async def _response(
        self, path: str, body: Json, working: Working, *, whole: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The pauses between tries are not the agent's time."""
        data, retries = orjson.dumps(body), 0
        while True:
            try:
                working(math.inf)
                response = await self._try_once(path, data, whole=whole)
                break
            except _PassingError as error:
                if retries == self._settings.max_retries or (error.wait or 0) > _LONGEST_WAIT:
                    raise self.fault(f"{error} (tried {retries + 1} times)", error.status) from error
                backoff = min(_FIRST_WAIT * 2 ** min(retries, 10), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
                working(0)
                await asyncio.sleep(backoff if error.wait is None else error.wait)
                retries += 1
        try:
            yield response
        except _CONNECTION_ERRORS as error:
            raise self.fault(describe(error)) from error
        finally:
            response.release()

    async def _try_once(self, path: str, data: bytes, *, whole: bool) -> aiohttp.ClientResponse:
        try:
            response = await self._session.post(self.base_url + path, data=data, allow_redirects=False)
            if whole or response.status != 200:
                await response.read()
        except _CONNECTION_ERRORS as error:
            raise _PassingError(describe(error), 502) from error
        if response.status != 200:
            raise self._refusal(response, await response.read())
        return response

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> Exception:
        status, (message, code) = response.status, _explanation(body)
        message = self._without_key(message)[:2000]
        if status in (401, 402) or code in _NO_CREDIT:
            return RollmeshError(f"{self._key_path}: the provider refuses this key, with status {status}: {message}")
        passing = status in (408, 409, 429) or status >= 500
        told = 429 if status == 429 else 502
        if passing and response.headers.get("x-should-retry") != "false":
            return _PassingError(f"status {status}: {message}", told, _wait_asked_for(response.headers))
        if passing or status < 400:
            return self.fault(f"status {status}: {message}", told)
        return ApiError(message, status=status, code=code)

    def _checked(self, data: bytes) -> Json:
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:
            value = None
        if not isinstance(value, dict) or value.get("error"):
            raise self.fault(self._without_key(_explanation(data)[0])[:2000])
        return value

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _explanation(body: bytes) -> tuple[str, str | None]:
    """An error's message and code."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        value: Any = orjson.loads(body)
        error = value.get("error", value)
        return str(error["message"]), error["code"] if isinstance(error.get("code"), str) else None
    return body.decode(errors="replace"), None


def _wait_asked_for(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
