"""Runs in the scheduler's pod, as the run's admin. The first argument names a function, and the rest are its own."""

import dataclasses
import json
import os
import sys

from rollmesh import Client
from rollmesh.rpc.client import Peer, bearer, blocking_channel
from rollmesh.rpc.credentials import SECRET_VARIABLE, Role, Signer
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh.v1.scheduler_pb2_grpc import SchedulerServiceStub

ADDRESS = "127.0.0.1:7100"
TOKEN = Signer(os.environ[SECRET_VARIABLE]).issue(Role.ADMIN)
SCHEDULER = SchedulerServiceStub(blocking_channel(Peer(ADDRESS)))


def submit(group_id, task_json):
    group = pb.Group(id=group_id, split="probes", task_json=task_json, size=1)
    SCHEDULER.SubmitGroups(pb.SubmitGroupsRequest(groups=[group]), metadata=bearer(TOKEN))


def show(group_id):
    with Client(ADDRESS, TOKEN) as client:
        return dataclasses.asdict(client.rollout(f"{group_id}-0"))


def ended(group_id):
    while not SCHEDULER.WaitGroups(pb.WaitGroupsRequest(group_ids=[group_id]), metadata=bearer(TOKEN)).rollouts:
        pass
    return show(group_id)


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
