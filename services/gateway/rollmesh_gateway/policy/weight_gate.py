"""Which weights the engine serves, and the gate that holds calls while they change."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import grpc

from rollmesh.errors import describe
from rollmesh.rpc.client import RefusalError
from rollmesh.runtime.waiting import Interrupter, Occupancy
from rollmesh.transfer.stream import LinkError, Stream
from rollmesh.v1.gateway_pb2 import Policy, UpdateWeightsRequest, UpdateWeightsResponse
from rollmesh_gateway.engines.base import Engine, Fingerprint, Source
from rollmesh_gateway.store.token_store import ServedWeights, TokenStore

log = logging.getLogger(__name__)
_STREAM = "unix:"


class WeightGate:
    def __init__(self, engine: Engine, store: TokenStore) -> None:
        self.updating = Interrupter()
        """Cuts short the sampling that can go on with other weights."""
        self._engine = engine
        self._store = store
        self._policy = Policy()
        self._source: Source = None
        self._ready = asyncio.Event()
        self._sampling = Occupancy()
        self._one_update = asyncio.Lock()
        self._last_update: tuple[UpdateWeightsRequest, UpdateWeightsResponse] | None = None

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Policy]:
        """Wait for weights, which then stay until the block ends."""
        while not self._ready.is_set():
            await self._ready.wait()
        with self._sampling:
            yield self._policy

    async def restore(self) -> None:
        """Serve what was being served before a restart, if exactly that can be loaded."""
        if not (stored := await self._store.weights()):
            return
        try:
            fingerprint = await self._load(stored.folder)
            if str(fingerprint.value) != stored.fingerprint:
                raise ValueError("the weights there have changed")
        except Exception as error:
            log.warning(
                "calls wait for the next update, as version %d cannot be loaded again: %s", stored.version, error
            )
            return
        self._policy = Policy(version=stored.version, id=stored.policy_id)
        self._ready.set()

    async def update(self, request: UpdateWeightsRequest) -> UpdateWeightsResponse:
        # A caller that hangs up must not leave the engine with half of each set of weights.
        return await asyncio.shield(self._update(request))

    async def sleep(self) -> None:
        await asyncio.shield(self._sleep())

    async def _sleep(self) -> None:
        async with self._one_update:
            await self._stop_serving()
            await self._engine.sleep()

    async def _update(self, request: UpdateWeightsRequest) -> UpdateWeightsResponse:
        async with self._one_update:
            if self._last_update and self._last_update[0] == request:
                return self._last_update[1]
            place = self._place(request)
            await self._stop_serving()
            response = await self._load_and_probe(request, place)
            policy = request.policy
            served = ServedWeights(policy.id, policy.version, place, str(response.fingerprint))
            await self._store.set_weights(served)
            self._policy, self._last_update = policy, (request, response)
            self._ready.set()
            return response

    def _place(self, request: UpdateWeightsRequest) -> str:
        if not request.stream:
            return request.folder
        if request.folder:
            raise RefusalError(grpc.StatusCode.INVALID_ARGUMENT, "give either a folder or a stream")
        if not self._engine.takes_streams:
            raise RefusalError(grpc.StatusCode.UNIMPLEMENTED, "the engine's weights are not on the gateway's machine")
        if not Stream(Path(request.stream)).is_open():
            raise RefusalError(grpc.StatusCode.UNIMPLEMENTED, f"the gateway cannot reach {request.stream}")
        return _STREAM + request.stream

    async def _stop_serving(self) -> None:
        self._last_update = None
        self._ready.clear()
        self.updating.interrupt()
        if isinstance(self._source, Stream):
            self._source.superseded = True
        await self._store.set_weights(None)
        await self._sampling.emptied()

    async def _load_and_probe(self, request: UpdateWeightsRequest, place: str) -> UpdateWeightsResponse:
        try:
            fingerprint = await self._load(place)
            probe = await self._engine.score(list(request.probe_ids)) if len(request.probe_ids) > 1 else []
        except LinkError as error:
            raise RefusalError(grpc.StatusCode.UNIMPLEMENTED, str(error)) from error
        except Exception as error:
            origin = "the learner's stream" if request.stream else request.folder or "model.name"
            message = f"cannot load version {request.policy.version} from {origin}"
            log.exception(message)
            raise RefusalError(grpc.StatusCode.FAILED_PRECONDITION, f"{message}: {describe(error)[:2000]}") from error
        return UpdateWeightsResponse(dtype=fingerprint.dtype, fingerprint=fingerprint.value, probe_logprobs=probe)

    async def _load(self, place: str) -> Fingerprint:
        source = _source(place)
        fingerprint = await self._engine.load(source)
        self._source = source
        return fingerprint


def _source(place: str) -> Source:
    if place.startswith(_STREAM):
        if not (stream := Stream(Path(place.removeprefix(_STREAM)))).is_open():
            raise ConnectionError("the learner does not offer these weights now")
        return stream
    if place and not Path(place).is_dir():
        raise FileNotFoundError(f"the gateway sees no folder {place}")
    return Path(place) if place else None
