"""The training loop against the real scheduler, gateway and Envoy."""

import asyncio
import gc
import json
from collections import Counter

import aiohttp
import pytest

from rollmesh import Client
from rollmesh.errors import RollmeshError
from rollmesh_gateway.engines.base import EngineError
from rollmesh_gateway.engines.factory import create_engine
from rollmesh_learner.algorithm.types import Update
from tests.support.project import Project, wait_until
from tests.support.simulated import Agent, CountingBackend, mesh_of, train, training, until


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, grader=None, data={"train": "train.jsonl"})


def consumed(project):
    """Each step's tasks, through the public API."""
    steps = {}
    with Client(project.run) as client:
        for rollout in client.rollouts(split="train"):
            if rollout.step and rollout.id.endswith("-0"):
                steps.setdefault(rollout.step, []).append(rollout.task_index)
    return dict(sorted(steps.items()))


def manifest(project, step):
    return project.run / "checkpoints" / f"step-{step}" / "rollmesh.json"


def saved_steps(project):
    return sorted(int(path.name.removeprefix("step-")) for path in project.run.glob("checkpoints/step-*"))


async def test_epochs_take_every_task_once_each_and_end_with_a_short_step(project):
    await train(mesh_of(project, "train.epochs=2", "train.tasks_per_step=3"))
    steps = consumed(project)
    assert [len(tasks) for tasks in steps.values()] == [3, 3, 3, 3, 3, 1]
    order = [task for tasks in steps.values() for task in tasks]
    assert sorted(order[:8]) == sorted(order[8:]) == list(range(8))
    assert order[:8] != order[8:]
    assert [line["step"] for line in project.metrics()] == [1, 2, 3, 4, 5, 6]


async def test_slow_group_carries_over_whole_and_nothing_older_than_the_bound_trains(project):
    backend = CountingBackend()

    async def agent(me):
        if me.task["n"] == 0:
            await me.chat()
            await until(lambda: len(project.metrics()) >= 2, run)
        await me.play()

    mesh = mesh_of(project, "train.steps=6", "train.max_staleness=2", "train.shuffle=false")
    async with training(mesh, agent, backend) as run:
        await run
    steps = consumed(project)
    assert 0 in steps[3]
    assert sorted(task for tasks in steps.values() for task in tasks) == sorted(n % 8 for n in range(12))
    ages = [
        [batch.policy_version - sample.policy_version for sample in trajectory.samples]
        for batch in backend.batches
        for trajectory in batch.trajectories
    ]
    assert ages.count([2, 0]) >= 2
    assert max(map(max, ages)) == max(line["staleness"] for line in project.metrics()) == 2
    assert sum(line["stale_groups"] for line in project.metrics()) == 0


async def test_run_killed_with_tasks_in_flight_consumes_each_task_once(project):
    settings = ["train.epochs=1", "train.tasks_per_step=1", "train.max_staleness=3", "train.shuffle=false"]
    settings += ["run.checkpoint_every=2"]
    in_flight = set()

    async def stuck_after_two(me):
        if me.task["n"] >= 2:
            await me.chat()
            in_flight.add(me.task["n"])
            await asyncio.Event().wait()
        await me.play()

    async with training(mesh_of(project, *settings), stuck_after_two, CountingBackend()) as run:
        await until(lambda: in_flight == {2, 3, 4, 5}, run)
    await train(mesh_of(project, *settings), backend=CountingBackend())
    assert Counter(task for tasks in consumed(project).values() for task in tasks) == Counter(range(8))
    assert [line["step"] for line in project.metrics()] == list(range(1, 9))


async def test_resume_reuses_fresh_rollouts_and_reruns_those_of_abandoned_weights(project):
    settings = ["train.steps=5", "train.tasks_per_step=1", "train.shuffle=false", "run.checkpoint_every=2"]
    played = []

    async def agent(me):
        played.append(me.task["n"])
        await (asyncio.Event().wait() if played.count(4) <= 2 and me.task["n"] == 4 else me.play())

    # With the checkpoint of step 4 damaged, steps 3 and 4 are lost, and so are the weights that step 4 sampled from.
    async with training(mesh_of(project, *settings), agent, CountingBackend()) as run:
        await until(lambda: played.count(4) == 2, run)
    manifest(project, 4).write_text("{")
    backend = CountingBackend()
    await train(mesh_of(project, *settings), agent, backend)
    assert [played.count(task) for task in range(4)] == [2, 2, 2, 4]
    assert consumed(project) == {step: [step - 1] for step in range(1, 6)}
    assert [line["stale_groups"] for line in project.metrics()[:4]] == [0, 0, 0, 1]
    assert [(line["step"], line["staleness"]) for line in project.metrics()] == [(step, 0) for step in range(1, 6)]
    assert [batch.policy_version for batch in backend.batches] == [2, 3, 4]
    assert (project.run / "checkpoints/damaged-4").is_dir()


async def test_reward_that_is_always_zero_gives_no_update_then_a_diagnosis_and_a_stop(project):
    async def hopeless(me):
        await me.chat()
        await me.reward(0)

    backend = CountingBackend()
    with pytest.raises(RollmeshError, match=r"3 steps in a row.*every reward was 0"):
        await train(mesh_of(project, "train.steps=50", "train.max_idle_steps=3"), hopeless, backend)
    assert [line["updated"] for line in project.metrics()] == [False] * 3
    assert not backend.batches
    assert (project.summary()["steps"], project.summary()["complete"]) == (3, False)


@pytest.mark.parametrize(("stream", "version"), [(True, 0), (False, 1)])
async def test_weight_update_that_silently_does_nothing_stops_the_run_within_one_step(
    project, tiny_model, stream, version
):
    from rollmesh_gateway.engines.torch import TorchEngine

    class Forgetful(TorchEngine):
        async def load(self, source):
            return await super().load(None)

    real = [f"model.name={tiny_model}", "inference.engine=torch", "learner.backend=torch", "train.learning_rate=1e-6"]
    mesh = mesh_of(project, *real, f"mesh.stream_weights={stream}")
    with pytest.raises(RollmeshError, match=f"update to version {version} did not take effect"):
        await train(mesh, engine=Forgetful(mesh.config))
    assert not project.metrics()


async def test_logprobs_that_differ_from_the_samplers_stop_the_run_before_it_publishes(project):
    class Drifting(CountingBackend):
        def train(self, batch):
            return Update(updated=True, logprob_gap=0.5)

    with pytest.raises(RollmeshError, match=r"logprobs differ by 0\.5"):
        await train(mesh_of(project), backend=Drifting())
    assert not list(project.run.glob("weights/*"))


async def test_only_the_served_weights_and_those_before_them_are_on_disk(project):
    await train(mesh_of(project, "train.steps=5"), backend=CountingBackend())
    assert sorted(folder.name[0] for folder in project.run.glob("weights/*")) == ["4", "5"]


async def test_last_checkpoints_and_the_best_are_kept_and_old_calls_are_let_go(project):
    async def best_after_step_two(me):
        await (me.play() if me.claims.training else me.reward(float(len(project.metrics()) == 2)))

    settings = ["train.steps=6", "eval.every=1", "data.val=val.jsonl", "run.keep_checkpoints=2", "run.keep_steps=3"]
    await train(mesh_of(project, *settings), best_after_step_two, CountingBackend())
    assert saved_steps(project) == [2, 5, 6]
    assert project.summary()["best_checkpoint"].endswith("step-2")
    assert [json.loads(line)["step"] for line in (project.run / "validation.jsonl").open()] == list(range(7))
    with Client(project.run) as client:
        assert {record.step for record in client.tokens()} == {4, 5, 6}
        assert len(list(client.rollouts(split="train", state="succeeded"))) == 24


async def test_full_disk_costs_old_checkpoints_first_and_never_the_newest(project):
    class Cramped(CountingBackend):
        def save(self, folder):
            (folder / "half-written").write_text("x")
            if len(saved_steps(project)) >= 2 or len(self.batches) == 4:
                raise OSError(28, "No space left on device")

    settings = ["run.checkpoint_every=1", "run.keep_checkpoints=5"]
    await train(mesh_of(project, "train.steps=5", *settings), backend=Cramped())
    assert sorted(path.name for path in (project.run / "checkpoints").iterdir()) == ["step-3", "step-5"]
    with pytest.raises(RollmeshError, match=r"cannot save .*step-9.*No space left.*--resume"):
        await train(mesh_of(project, "train.steps=9", *settings), backend=Cramped())
    assert saved_steps(project) == [8]


async def test_run_with_only_damaged_checkpoints_does_not_start_over(project):
    class Writing(CountingBackend):
        def save(self, folder):
            (folder / "weights").write_text("1234")

    await train(mesh_of(project), backend=Writing())
    (project.run / "checkpoints/step-2/weights").write_text("1235")
    with pytest.raises(RollmeshError, match=r"step-2 is damaged \(weights has changed"):
        await train(mesh_of(project, "train.steps=3"), backend=Writing())
    assert len(project.metrics()) == 2


async def test_time_held_for_a_weight_update_does_not_count_against_the_time_out(project):
    mesh = mesh_of(project, "train.tasks_per_step=1", "train.max_staleness=1", "train.shuffle=false", "agent.timeout=4")
    engine, loading = create_engine(mesh.config), asyncio.Event()
    load = engine.load

    async def slow_load(folder):
        if folder and not loading.is_set():
            loading.set()
            await asyncio.sleep(mesh.config.agent.timeout + 1)
        return await load(folder)

    async def agent(me):
        if me.task["n"] == 1:
            await loading.wait()
        await me.play()

    engine.load = slow_load
    await train(mesh, agent, CountingBackend(), engine)
    assert project.summary()["rollouts"] == {"succeeded": 4, "failed": 0, "cancelled": 0, "retried": 0}


async def test_stalled_run_says_what_it_is_waiting_for(project, caplog):
    async def waits_to_be_noticed(me):
        await until(lambda: "waiting for agents: 4 are running" in caplog.text, run)
        await Agent.play(me)

    async with training(mesh_of(project, "train.steps=1", "mesh.stall_seconds=0.2"), waits_to_be_noticed) as run:
        await run
    assert "no progress for" in caplog.text


async def test_no_service_holds_on_to_anything_of_a_rollout_that_is_over(project):
    """Memory itself is measured by benchmarks/load.py. This counts live objects, which does not vary."""
    live = []

    class Counting(CountingBackend):
        def train(self, batch):
            if len(project.metrics()) in (3, 13):
                gc.collect()
                live.append(len(gc.get_objects()))
            return Update(updated=True)

    shape = ["train.steps=14", "train.tasks_per_step=8", "train.group_size=8", "run.checkpoint_every=100"]
    await train(mesh_of(project, *shape), backend=Counting())
    assert live[1] - live[0] < 10 * 64


async def test_agent_that_catches_a_failure_of_the_mesh_is_run_again_and_not_scored(project):
    mesh = mesh_of(project, "train.steps=1")
    engine = create_engine(mesh.config)
    generate, failures = engine.generate, [EngineError("out of memory")]

    async def failing_once(prompt, sampling):
        if failures:
            raise failures.pop()
        async for chunk in generate(prompt, sampling):
            yield chunk

    async def gives_up_quietly(me):
        try:
            await me.chat()
        except aiohttp.ClientResponseError:
            await me.reward(0)
        else:
            await me.reward(1)

    engine.generate = failing_once
    await train(mesh, gives_up_quietly, engine=engine)
    assert (project.metrics()[0]["reward"], project.summary()["rollouts"]["retried"]) == (1, 1)


async def test_rollout_that_is_retried_after_its_group_was_read_trains_with_its_new_result(project):
    waiting, retried = [], asyncio.Event()

    async def agent(me):
        if me.task["n"] == 1:
            await retried.wait()
        elif me.claims.rollout_id.endswith("-0") and me.claims.number == 1:
            waiting.append(me.claims.rollout_id)
            await asyncio.Event().wait()
        await me.play()

    def cancel_then_retry():
        with Client(project.run) as client:
            client.cancel(waiting[0])
            wait_until(lambda: client._progress().rollouts_done == 2, "the learner to read the group")
            client.retry(waiting[0])

    async with training(mesh_of(project, "train.steps=1", "train.shuffle=false"), agent) as run:
        await until(lambda: waiting, run)
        await asyncio.to_thread(cancel_then_retry)
        retried.set()
        await run
    assert project.metrics()[0]["scored"] == 4
