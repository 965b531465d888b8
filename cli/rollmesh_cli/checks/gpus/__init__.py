"""Checking vLLM, verl and the GPUs before anything starts, since each takes minutes to fail by itself."""

from rollmesh_cli.checks.gpus.stack import check_gpu_stack

__all__ = ["check_gpu_stack"]
