"""Nothing that is done to a copy of a run folder touches the original, and a moved folder stays the same run."""

import asyncio
import json
import shutil

import pytest
import sqlalchemy as sa

from rollmesh import Client
from rollmesh.errors import UsageError
from rollmesh.run.folder import RunFolder
from tests.support.project import Project
from tests.support.simulated import mesh_of, train, training, until

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, postgres_server):
    run = {"dir": "runs/test", "checkpoint_every": 1, "keep_checkpoints": 1}
    return Project(
        tmp_path, grader=None, data={"train": "train.jsonl"}, mesh={"database": postgres_server.url}, run=run
    )


@pytest.fixture
def server(postgres_server):
    engine = sa.create_engine(sa.make_url(postgres_server.url).set(drivername="postgresql+psycopg"))
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        yield connection
    engine.dispose()


def schema_of(run):
    return f"rollmesh_{RunFolder(run).open()}"


def stored(server, schema):
    """Every row and counter."""
    inspector = sa.inspect(server)
    names = inspector.get_table_names(schema) + inspector.get_sequence_names(schema)
    return {name: sorted(map(repr, server.exec_driver_sql(f"SELECT * FROM {schema}.{name}"))) for name in names}


def shape(server, schema):
    queries = (
        "SELECT indexdef FROM pg_indexes WHERE schemaname = %s",
        "SELECT table_name, column_name, data_type, is_nullable, column_default FROM information_schema.columns "
        "WHERE table_schema = %s",
    )
    return {repr(row).replace(schema, "") for query in queries for row in server.exec_driver_sql(query, (schema,))}


def steps_in(run):
    with Client(run) as client:
        return sorted({rollout.step for rollout in client.rollouts()})


def as_released(run):
    marker = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps({key: marker[key] for key in ("rollmesh_run_format", "id")}))


@pytest.mark.parametrize("kind", ["new", "of the last release", "after the original has moved"])
async def test_copy_goes_on_with_rows_of_its_own(project, server, kind):
    original, copy = project.run, project.folder / "runs/copy"
    await train(mesh_of(project, "train.steps=2"))
    if kind == "of the last release":
        as_released(original)
    shutil.copytree(original, copy)
    if kind == "new":
        await train(mesh_of(project, "train.steps=3"))
    if kind == "after the original has moved":
        original = original.rename(project.folder / "runs/moved")
    before = stored(server, schema_of(original))

    await train(mesh_of(project, "train.steps=4", "run.dir=runs/copy", "run.keep_steps=1"))
    assert stored(server, schema_of(original)) == before
    assert shape(server, schema_of(copy)) == shape(server, schema_of(original))
    counts = RunFolder(copy).summary()["rollouts"]
    assert counts["succeeded"] == 4 * 4, "it has the original's history, and reuses what the original went on to run"


async def test_moved_folder_keeps_its_rows_and_reading_a_copy_writes_nothing(project, server):
    await train(mesh_of(project, "train.steps=1"))
    schema, schemas = schema_of(project.run), sa.inspect(server).get_schema_names()
    moved = project.run.rename(project.folder / "runs/moved")
    await train(mesh_of(project, "train.steps=2", "run.dir=runs/moved"))
    assert schema_of(moved) == schema

    copy = shutil.copytree(moved, project.folder / "runs/copy")
    before = stored(server, schema)
    assert await asyncio.to_thread(steps_in, copy) == [1, 2]
    assert (stored(server, schema), sa.inspect(server).get_schema_names()) == (before, schemas)

    # Reading migrates an older database, which is not a copy's to do.
    server.exec_driver_sql(f"DELETE FROM {schema}.ledger_version")
    with pytest.raises(UsageError, match=r"older format.*--resume"):
        await asyncio.to_thread(steps_in, copy)


async def test_copy_of_a_live_run_cannot_steer_the_original(tmp_path):
    project = Project(tmp_path, grader=None, data={"train": "train.jsonl"})
    started = []

    async def waits(me):
        started.append(me.claims.rollout_id)
        await asyncio.Event().wait()

    def steer(run):
        with Client(run) as client:
            client.cancel(started[0])

    async with training(mesh_of(project), waits) as run:
        await until(lambda: len(started) == 4, run)
        copy = shutil.copytree(project.run, tmp_path / "copy")
        with pytest.raises(UsageError, match="not live"):
            await asyncio.to_thread(steer, copy)
        await asyncio.to_thread(steer, project.run)


def test_command_tells_a_copy_that_has_taken_the_originals_path(tmp_path, postgres_server, server):
    project = Project(tmp_path, mesh={"database": postgres_server.url})
    project.train()
    original = project.run.rename(tmp_path / "runs/original")
    shutil.copytree(original, project.run)
    before = stored(server, schema_of(original))
    done = project.train("--resume", "train.steps=4", "run.keep_steps=1", "run.keep_checkpoints=1")
    assert "is a copy" in done.stdout + done.stderr
    assert stored(server, schema_of(original)) == before
    assert (steps_in(original), steps_in(project.run)) == ([0, 1, 2], [0, 1, 2, 3, 4])
