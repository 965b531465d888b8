"""The seconds that new weights take from a learner to an engine in another process: streamed, and through a folder."""

import copy
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from rollmesh.models.weights import outgoing, read_weights, receive_weights, stored_tensors, write_weights
from rollmesh.transfer.checks import fingerprint
from rollmesh.transfer.links import finish_work
from rollmesh.transfer.receiver import Receiver
from rollmesh.transfer.sender import Sender
from rollmesh.transfer.stream import LOCAL_NCCL_VARIABLES
from rollmesh_learner.backends.lora import merged_parameters

DTYPE = torch.bfloat16
STREAMS = 4
PATIENCE_SECONDS = 120


def measure_weights(model, device) -> dict:
    """`model` is in float32, on the device. The first stream is reported apart, since it loads CUDA's kernels."""
    device = torch.device(device)
    sender, expected = Sender(device), _evidence(dict(merged_parameters(model, device, DTYPE)).items(), model)
    with tempfile.TemporaryDirectory() as folder, _process(_engine, model.config, device) as engine:

        def stream():
            tensors = outgoing(model, merged_parameters(model, device, DTYPE), checkpoint_format=False)
            sent = sender.send(tensors, [engine.ask("listen", f"{folder}/engine")], DTYPE)
            assert sent == engine.answer() == expected["fingerprint"], "the fingerprints differ"

        def through_folder():
            written = write_weights(model, merged_parameters(model, device, DTYPE), Path(folder, "weights"), DTYPE)
            assert written == engine.ask("read", Path(folder, "weights")), "the fingerprints differ"

        def seconds(transfer):
            engine.ask("clear")
            finish_work(device)
            started = time.perf_counter()
            transfer()
            took = time.perf_counter() - started
            assert engine.ask("evidence") == expected, "the engine holds other values than the learner"
            return took

        first, *later = [seconds(stream) for _ in range(STREAMS)]
        return {
            "link": "CUDA IPC" if device.type == "cuda" else "shared memory",
            "gigabytes": sum(parameter.numel() for parameter in model.parameters()) * DTYPE.itemsize / 1e9,
            "first_stream_seconds": first,
            "stream_seconds": statistics.median(later),
            "folder_seconds": seconds(through_folder),
        }


def check_group(device) -> dict:
    """The way between two GPUs, on one: twice whole, then with the receiver killed. gloo stands in on a CPU.

    NCCL refuses two ranks on one GPU unless it takes them for two hosts, so the bytes go over loopback, slowly.
    """
    device = torch.device(device)
    with (
        tempfile.TemporaryDirectory() as folder,
        _process(_group_sender, device) as sender,
        _process(_group_receiver, device, f"{folder}/engine") as receiver,
    ):
        groups = []
        for _ in range(2):
            groups.append((address := receiver.ask("whole")).group)
            assert sender.ask(address) == receiver.answer(), "the fingerprints differ"
        assert groups[1], "the group was not kept"
        assert sender.ask(receiver.ask("die")) is not None
    return {"link": "NCCL" if device.type == "cuda" else "gloo", "whole": True, "sender_outlives_receiver": True}


def _evidence(parameters, model):
    """The fingerprint, and of each tensor a sample of values that tells their order too."""
    tensors = dict(outgoing(model, parameters, checkpoint_format=False))
    samples = {
        name: value.detach().flatten()[:: max(1, value.numel() // 61)].to(DTYPE).tolist()
        for name, value in tensors.items()
    }
    return {"fingerprint": fingerprint(tensors.values(), DTYPE), "samples": samples}


def _engine(pipe, config, device):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=DTYPE)
    model.to_empty(device=device).requires_grad_(False).tie_weights()
    receiver = Receiver(device, DTYPE)
    while True:
        match pipe.recv():
            case ("listen", path):
                pipe.send(receiver.listen(path))
                pipe.send(receive_weights(model, receiver))
            case ("read", folder):
                read_weights(model, SimpleNamespace(name="the model", trust_remote_code=False), folder)
                pipe.send(fingerprint(stored_tensors(model).values(), DTYPE))
            case ("clear",):
                for tensor in stored_tensors(model).values():
                    tensor.zero_()
                pipe.send(finish_work(device))
            case ("evidence",):
                pipe.send(_evidence(model.named_parameters(), model))


def _group_sender(pipe, device):
    os.environ.update(LOCAL_NCCL_VARIABLES, NCCL_HOSTID="learner")
    sender = Sender(device, timeout=30, always_group=True)
    size = 1 << (26 if device.type == "cuda" else 20)
    while True:
        (address,) = pipe.recv()
        tensors = ((str(index), torch.randn(size, dtype=DTYPE, device=device)) for index in range(6))
        pipe.send(sender.send(tensors, [address], DTYPE))


def _group_receiver(pipe, device, path):
    os.environ.update(LOCAL_NCCL_VARIABLES, NCCL_HOSTID="engine")
    receiver = Receiver(device, DTYPE)
    while True:
        (fate,) = pipe.recv()
        pipe.send(receiver.listen(path))
        for _ in receiver.receive():
            if fate == "die":
                os._exit(1)
        pipe.send(receiver.fingerprint)


@contextmanager
def _process(work, *arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()

    def answer():
        if not ours.poll(PATIENCE_SECONDS):
            raise TimeoutError(f"{work.__name__} has not answered in {PATIENCE_SECONDS} seconds")
        return ours.recv()

    def ask(*message):
        ours.send(message)
        return answer()

    try:
        yield SimpleNamespace(ask=ask, answer=answer)
    finally:
        process.kill()
        process.join()
