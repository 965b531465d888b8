from rollmesh.runtime.processes import run_service
from rollmesh_sidecar.main import run

run_service(run())
