"""The launcher and the official client, against an API server that misbehaves on cue."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.rpc.client import Peer
from rollmesh.runtime.waiting import first_of
from rollmesh_runner.launchers.kubernetes.api import Pace
from rollmesh_runner.launchers.kubernetes.launcher import kubernetes_launcher
from rollmesh_runner.launchers.kubernetes.manifests import ATTEMPT_ANNOTATION, JOB_LABEL
from tests.cluster.launching import new_job

PEER = Peer("mesh:1")


class FakeCluster:
    """A Job gets a running pod at once. Watches tell nothing, so news arrives only when the pods are listed again."""

    def __init__(self):
        self.jobs, self.pods, self.refusals = {}, [], []
        self.watches = asyncio.Queue()
        self.deleted = asyncio.Queue()

    async def handle(self, request):
        resource, _, name = request.match_info["path"].partition("/")
        if request.method == "POST" and self.refusals:
            return web.json_response({"message": "not now"}, status=self.refusals.pop(0))
        if "watch" in request.query:
            return await self._watch(request)
        if request.method == "POST" and resource == "jobs":
            return web.json_response(self._start(await request.json()))
        if request.method == "DELETE":
            self.jobs.pop(name, None)
            self.deleted.put_nowait(name)
        elif name and name not in self.jobs:
            return web.json_response({"message": "not found"}, status=404)
        items = self.pods if resource == "pods" else list(self.jobs.values())
        return web.json_response({"items": items, "metadata": {"resourceVersion": "1"}})

    def _start(self, job):
        name = job["metadata"]["name"]
        job["metadata"]["uid"] = name
        self.jobs[name] = job
        status = {"phase": "Running", "containerStatuses": [{"name": "agent", "state": {"running": {}}}]}
        metadata = {"name": f"{name}-pod", "uid": name, "labels": {JOB_LABEL: name}}
        self.pods.append({"metadata": metadata, "spec": job["spec"]["template"]["spec"], "status": status})
        self.watches.put_nowait("expire")
        return job

    async def _watch(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        if await self.watches.get() == "expire":
            await response.write(b'{"type": "ERROR", "object": {"code": 410}}\n')
        else:
            await response.write(b'{"type": "MODI')
            request.transport.abort()
        return response


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    fake, app = FakeCluster(), web.Application()
    app.router.add_route("*", "/{group:.*}/namespaces/team/{path:.*}", fake.handle)
    async with TestServer(app) as server:
        kubeconfig = {
            "clusters": [{"name": "fake", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "users": [{"name": "fake", "user": {"token": "none"}}],
            "contexts": [{"name": "fake", "context": {"cluster": "fake", "user": "fake", "namespace": "team"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield fake


def launching(scheduler=PEER, **mesh):
    sections = {"agent": {"image": "a", "command": ["run"]}, "runner": {"kubernetes": {"context": "fake"}}}
    config = Config.model_validate({"model": {"name": "none"}, "data": {}, "mesh": mesh, **sections})
    return kubernetes_launcher(config, scheduler, PEER, "runner-0")


def earlier_job(cluster, name, attempt_id):
    cluster.jobs[name] = {"metadata": {"name": name, "annotations": {ATTEMPT_ANNOTATION: attempt_id}}}


@pytest.mark.parametrize("how", ["expire", "cut"])
async def test_deletion_during_a_broken_watch_is_noticed(cluster, how):
    async def lose_the_pod():
        cluster.pods.clear()
        cluster.watches.put_nowait(how)
        await asyncio.Event().wait()

    cluster.refusals = [429, 503]
    async with launching() as launcher:
        result = await first_of(launcher.watch(), launcher.run(new_job(), lose_the_pod))
    assert result.failure.cause == "pod_deleted"
    assert not cluster.jobs


async def test_cancelled_attempt_takes_its_job_along(cluster):
    started = asyncio.Event()

    async def time_limit():
        started.set()
        await asyncio.Event().wait()

    async with launching() as launcher:
        await first_of(launcher.watch(), launcher.run(new_job(), time_limit), started.wait())
    assert started.is_set()
    assert not cluster.jobs


async def test_earlier_job_that_gets_no_lease_is_deleted(cluster):
    earlier_job(cluster, "old", "group-0.1")
    async with launching(lease_seconds=0.01) as launcher:
        assert launcher.adopted() == ["group-0.1"]
        assert await first_of(launcher.watch(), cluster.deleted.get()) == "old"


async def test_adopted_attempt_whose_job_has_gone_is_not_run_again(cluster):
    job = new_job()
    earlier_job(cluster, "old", job.claims.attempt_id)
    async with launching() as launcher:
        cluster.jobs.clear()
        result = await launcher.run(job, asyncio.Event().wait)
    assert result.failure.cause == "pod_deleted"
    assert not cluster.pods


async def test_mesh_on_loopback_is_refused():
    with pytest.raises(UsageError, match=r"pods cannot reach 127\.0\.0\.1:7100"):
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(launching(Peer("127.0.0.1:7100")))


def test_burst_of_requests_is_spread_out():
    pace = Pace(per_second=4)
    assert [pace.delay(now=100) for _ in range(7)] == [0, 0, 0, 0, 0.25, 0.5, 0.75]
    assert pace.delay(now=200) == 0
