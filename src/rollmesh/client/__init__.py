"""Reading and steering a run from Python, over the same gRPC API as the command line."""

from rollmesh.client.client import Client
from rollmesh.client.views import Attempt, Call, RefusedCall, Rollout, RolloutDetail, Status, TokenRecord

__all__ = ["Attempt", "Call", "Client", "RefusedCall", "Rollout", "RolloutDetail", "Status", "TokenRecord"]
