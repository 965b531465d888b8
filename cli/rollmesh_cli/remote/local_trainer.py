"""What takes a trainer's place for `serve --local`: an evaluation in a temporary folder, with no runner of its own."""

import contextlib
import importlib.util
import os
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from rollmesh.config import Config, dump_config
from rollmesh.config.data import Source
from rollmesh.config.monitoring import MetricsConfig
from rollmesh.config.run import MeshConfig
from rollmesh.datasets.files import files_of
from rollmesh.errors import RollmeshError, UsageError
from rollmesh.rpc.credentials import SECRET_VARIABLE, Role, Signer
from rollmesh.runtime.processes import ERROR_MARK, describe_exit, reserved_ports, running
from rollmesh_cli.output.live_progress import LiveProgress
from rollmesh_runner.remote.connection import Trainer


@contextlib.asynccontextmanager
async def stand_in_trainer(
    config: Config, display: LiveProgress
) -> AsyncIterator[tuple[Trainer, Callable[[], Awaitable[None]]]]:
    """The trainer, and a way to wait until each task has been run."""
    with (
        tempfile.TemporaryDirectory(prefix="rollmesh-", ignore_cleanup_errors=True) as scratch,
        reserved_ports(1) as (port,),
    ):
        address, secret = f"127.0.0.1:{port}", secrets.token_hex(32)
        file, log = Path(scratch, "rollmesh.yaml"), Path(scratch, "eval.log")
        file.write_text(dump_config(_for_evaluation(config, address, Path(scratch, "run"), display)))
        # The login that a trainer stores for itself is to go with the folder.
        env = os.environ | {SECRET_VARIABLE: secret, "XDG_CONFIG_HOME": scratch, "TMPDIR": scratch}
        command = [sys.executable, "-P", "-m", "rollmesh_cli", "eval", str(file)]
        with log.open("wb") as output:
            async with running(command, env=env, stdout=output, stderr=output) as process:

                async def finished() -> None:
                    if status := await process.wait():
                        said = f"\n{log.read_text(errors='replace')}".rpartition(f"\n{ERROR_MARK}")[2].strip()
                        kind = UsageError if status == UsageError.exit_status else RollmeshError
                        raise kind(said[-2000:] or f"the local services {describe_exit(status)}")

                yield Trainer(address, "local", lambda _: None, token=Signer(secret).issue(Role.ADMIN)), finished


def _for_evaluation(config: Config, address: str, folder: Path, display: LiveProgress) -> Config:
    data, engine = config.data, config.inference.engine
    if not (data.val or data.train):
        raise UsageError("data: --local runs the validation sets, or else the training set, and there is neither")
    if engine == "torch" and not importlib.util.find_spec("torch"):
        display.warn("torch is not installed. For real replies, set inference.engine=openai and inference.openai.")
        engine = "dummy"
    if engine == "dummy":
        display.warn("The dummy engine has no model: its replies are made up.")
    return config.model_copy(
        update={
            "data": data if data.val else data.model_copy(update={"val": {"tasks": _as_training(config)}}),
            "inference": config.inference.model_copy(update={"engine": engine}),
            "runner": config.runner.model_copy(update={"kind": "remote"}),
            "run": config.run.model_copy(update={"dir": folder}),
            "mesh": MeshConfig(scheduler=address),
            "metrics": MetricsConfig(enabled=False),
            "wandb": None,
        }
    )


def _as_training(config: Config) -> Source:
    """The training source, in a form that reads the same rows under a validation set's name."""
    source = config.data.train
    assert source
    if source.hub:
        return source.model_copy(update={"split": source.split or "train"})
    return source.model_copy(update={"path": files_of("train", source), "split": None})
