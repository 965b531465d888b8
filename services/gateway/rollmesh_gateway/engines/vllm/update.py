"""Giving several replicas the same weights at once."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from rollmesh.errors import RollmeshError
from rollmesh.transfer.stream import LinkError, Order, Stream, TransferError
from rollmesh_gateway.engines.vllm.replica import BrokenStreamError, Loaded, Replica, ReplicaError

T = TypeVar("T")
Outcomes = dict[Replica, Loaded | ReplicaError | RollmeshError]


async def update(replicas: Sequence[Replica], source: str | Stream, timeout: float) -> Outcomes:
    """A replica that refuses a folder has a RollmeshError. A stream's fault that is no replica's is raised."""
    if isinstance(source, str):
        return await each({replica: replica.load(source) for replica in replicas}, f"load {source}", timeout)
    if not source.is_open():
        raise TransferError("the learner does not offer these weights")
    asked = await each({replica: replica.listen(source) for replica in replicas}, "listen", timeout)
    outcomes: Outcomes = {replica: error for replica, error in asked.items() if isinstance(error, Exception)}
    if not (orders := {replica: order for replica, order in asked.items() if isinstance(order, Order)}):
        return outcomes
    # The learner gathers its shards once for them all.
    receivers = [receiver for order in orders.values() for receiver in order.receivers]
    together = Order(receivers, next(iter(orders.values())).dtype, checkpoint_format=True)
    receiving = asyncio.ensure_future(each({one: one.receive() for one in orders}, "take the weights", timeout))
    try:
        await source.send(together)
    except RollmeshError:
        await receiving
        raise
    except BaseException:
        receiving.cancel()
        raise
    outcomes |= await receiving
    broken = [error for error in outcomes.values() if isinstance(error, BrokenStreamError)]
    if len(broken) == len(replicas):
        raise LinkError(str(broken[0]))
    return outcomes


async def each(
    work: Mapping[Replica, Awaitable[T]], what: str, timeout: float
) -> dict[Replica, T | ReplicaError | RollmeshError]:
    """Each replica's result, or its error."""

    async def outcome(one: Awaitable[T]) -> T | ReplicaError | RollmeshError:
        try:
            return await asyncio.wait_for(one, timeout)
        except TimeoutError:
            return ReplicaError(f"it did not {what} in {timeout:g} seconds")
        except (ReplicaError, RollmeshError) as error:
            return error

    return dict(zip(work, await asyncio.gather(*map(outcome, work.values())), strict=True))


def agreed(outcomes: Outcomes) -> Loaded | None:
    """What the replicas that came through all hold."""
    if refusal := next((one for one in outcomes.values() if isinstance(one, RollmeshError)), None):
        raise refusal
    held = {replica.name: outcome for replica, outcome in outcomes.items() if isinstance(outcome, Loaded)}
    if len(set(held.values())) > 1:
        listing = ", ".join(f"{name} has {loaded.fingerprint.value:016x}" for name, loaded in held.items())
        raise RollmeshError(f"the vLLM replicas hold different weights after an update: {listing}")
    return next(iter(held.values()), None)
