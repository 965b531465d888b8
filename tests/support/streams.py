"""The learner's end of a stream, with no learner."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

from rollmesh.transfer.sender import Sender
from rollmesh.transfer.stream import Stream
from rollmesh.v1.gateway_pb2 import UpdateWeightsRequest
from rollmesh_learner.weights.transport import StreamServer


@asynccontextmanager
async def offered(tensors, **options):
    """Offers what `tensors(order)` gives, through the learner's own server and sender."""
    sender = Sender(torch.device("cpu"), **options)

    def send(order):
        return sender.send(tensors(order), order.receivers, getattr(torch, order.dtype))

    backend = SimpleNamespace(send_weights=lambda order: asyncio.to_thread(send, order))
    with tempfile.TemporaryDirectory() as folder:
        server, request = StreamServer(Path(folder), backend), UpdateWeightsRequest(policy={"id": "test"})
        await server.offer(request, "")
        try:
            yield Stream(Path(request.stream))
        finally:
            server.withdraw()
