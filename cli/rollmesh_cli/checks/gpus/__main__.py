"""The GPUs' check alone, for a container that starts the services itself. Its arguments are PROJECT [KEY=VALUE...]."""

import sys
from pathlib import Path

from rollmesh.config import load_config
from rollmesh.errors import RollmeshError
from rollmesh.runtime.processes import ERROR_MARK
from rollmesh_cli.checks.gpus import check_gpu_stack

try:
    check_gpu_stack(load_config(Path(sys.argv[1]), sys.argv[2:]), training=True)
except RollmeshError as error:
    print(f"{ERROR_MARK}{error}", file=sys.stderr)
    sys.exit(error.exit_status)
