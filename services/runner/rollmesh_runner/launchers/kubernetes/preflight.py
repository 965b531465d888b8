"""What can be checked about a project's pods with no cluster."""

from typing import Any

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.rpc.client import Peer
from rollmesh.workspaces.plan import TaskPlan
from rollmesh_runner.launchers.base import AgentSpec
from rollmesh_runner.launchers.kubernetes.manifests import Manifests
from rollmesh_runner.launchers.kubernetes.workspace_pod import check_plan

_CREDENTIAL = f"rm_agent_{'1' * 32}_{'1' * 16}_none-0_1_val_0_unsigned"


def check_pods(config: Config, task: dict[str, Any], env: dict[str, str]) -> None:
    """Build the manifests that this task would have."""
    nowhere = Peer("none:1")
    Manifests(config, nowhere, nowhere, "none").build(AgentSpec(_CREDENTIAL, _CREDENTIAL, task, env))


def check_workspace_pods(config: Config, plan: TaskPlan, task: dict[str, Any]) -> None:
    check_plan(plan)
    nowhere, job = Peer("none:1"), AgentSpec(_CREDENTIAL, _CREDENTIAL, task, {})
    Manifests(config, nowhere, nowhere, "none").build_workspace(job, plan.surroundings, for_agent=True, network=False)


def check_reachable(service: str, peer: Peer) -> None:
    if peer.address.startswith(("127.", "localhost:", "[::1]")):
        raise UsageError(
            f"mesh.{service}: pods cannot reach {peer.address}. Give a host:port of this machine that they can, "
            "and set mesh.listen. Or run the whole mesh in the cluster, with deploy/k8s/up.py."
        )
