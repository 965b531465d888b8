"""The preflight of traces, metrics and Weights & Biases. Once a run has begun, their problems are only logged."""

import os
import socket

from rollmesh.config import Config
from rollmesh.config.monitoring import METRICS_SOURCES
from rollmesh.errors import UsageError, describe, needs_extra
from rollmesh.telemetry import collector


def check_monitoring(config: Config) -> None:
    collector.protocol()
    if config.metrics.enabled and config.metrics.port:
        _check_ports(config)
    if config.wandb:
        _check_wandb()


def _check_ports(config: Config) -> None:
    host = config.mesh.listen
    for source in METRICS_SOURCES:
        port = config.metrics.port_of(source)
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError:
            raise UsageError(f"metrics.port: cannot listen on {host}:{port}, the port of the {source}") from None


def _check_wandb() -> None:
    with needs_extra("wandb", "wandb"):
        import wandb
    try:
        settings = wandb.Settings()
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
        ready = settings.mode in ("offline", "dryrun", "disabled") or wandb.login(prompt=False, verify=False)
    except (wandb.Error, ValueError) as error:
        raise UsageError(f"wandb: {describe(error)}") from None
    if not ready:
        raise UsageError(
            "wandb: you are not logged in to Weights & Biases. "
            "Run `wandb login`, or set WANDB_API_KEY, or set WANDB_MODE=offline."
        )
