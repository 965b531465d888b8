"""GatewayService for a run that has ended."""

from typing import Any, NoReturn

import grpc

from rollmesh.rpc.client import RefusalError
from rollmesh.rpc.server import Context
from rollmesh_gateway.records_servicer import RecordsServicer


class ArchiveServicer(RecordsServicer):
    async def _refuse(self, request: Any, context: Context) -> NoReturn:
        raise RefusalError(grpc.StatusCode.FAILED_PRECONDITION, "the run has ended, and only its records can be read")

    ServeHttp = Generate = CloseAttempt = GetHeldTime = GetEngineUsage = UpdateWeights = Sleep = DeleteCalls = _refuse
