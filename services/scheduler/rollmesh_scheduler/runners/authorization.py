"""Holds a runner with an issued token to the attempts that were leased with that token."""

from collections.abc import Sequence

import grpc
import sqlalchemy as sa

from rollmesh.rpc.client import RefusalError
from rollmesh.rpc.credentials import Caller, Role
from rollmesh.runtime.database import Database
from rollmesh.telemetry import spans
from rollmesh_scheduler.ledger import rows
from rollmesh_scheduler.ledger.tables import attempts
from rollmesh_scheduler.runners.registry import RunnerRegistry, token_of


class Ownership:
    """An attempt's runner never changes, so these checks need not share a transaction with what they guard."""

    def __init__(self, registry: RunnerRegistry, database: Database) -> None:
        self._registry = registry
        self._db = database

    async def check(self, caller: Caller, attempt_id: str) -> None:
        if not caller.issued_as:
            return
        if not (runner := (await self._own(caller, attempts.c.id, [attempt_id])).get(attempt_id)):
            raise RefusalError(grpc.StatusCode.PERMISSION_DENIED, f"attempt {attempt_id} is not this runner's")
        if not self._registry.is_current(runner):
            raise rows.over(attempt_id)

    async def own_attempts(self, caller: Caller, attempt_ids: Sequence[str]) -> list[str]:
        return list(await self._own(caller, attempts.c.id, attempt_ids) if caller.issued_as else attempt_ids)

    async def own_spans(self, caller: Caller, request: spans.ExportRequest) -> spans.ExportRequest:
        """The request, without the spans of other runners' attempts."""
        if caller.role == Role.SIDECAR and self._registry.has_tokens:
            # A revoked runner still holds the credentials of its leases.
            attempt = await self._db.run(lambda db: rows.attempt(db, caller.attempt.attempt_id))
            self._registry.check_token(token_of(attempt.runner))
        if caller.issued_as:
            traces = {span.trace_id.hex() for _, span in spans.each_span(request)}
            own = await self._own(caller, attempts.c.trace_id, list(traces))
            for scope in (scope for resource in request.resource_spans for scope in resource.scope_spans):
                for index in reversed(range(len(scope.spans))):
                    if scope.spans[index].trace_id.hex() not in own:
                        del scope.spans[index]
        return request

    async def _own(self, caller: Caller, key: sa.Column[str], values: Sequence[str]) -> dict[str, str]:
        """The runner of each of these attempts that is the caller's."""
        query = sa.select(key, attempts.c.runner).where(key.in_(values))
        found = await self._db.run(lambda db: db.execute(query).all()) if values else []
        return {value: runner for value, runner in found if token_of(runner) == caller.issued_as}
