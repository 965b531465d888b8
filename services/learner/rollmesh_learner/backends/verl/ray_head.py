"""Run as a script, this is a one-machine Ray, until it is killed: `head.py FOLDER WORKERS GPUS ADDRESS_PIPE`."""

import os
import signal
import sys


def main(folder: str, workers: str, gpus: str, address_pipe: str) -> None:
    import ray

    ray.init(
        "local",
        num_cpus=int(workers),
        num_gpus=int(gpus),
        object_store_memory=1 << 30,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=folder,
    )
    os.write(int(address_pipe), f"{ray.get_runtime_context().gcs_address}\n".encode())
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
