"""What the engine and the back end run on, under names that two machines or containers agree on."""

from rollmesh.config import Config
from rollmesh.gpus.assignment import verl_gpus, visible_gpus, vllm_gpus
from rollmesh.gpus.nvidia_smi import card_named, read_cards

CPU = "cpu"


def engine_devices(config: Config) -> list[str]:
    """Each GPU's UUID, the URL of each server that Rollmesh did not start, or `cpu`. A hosted model has none."""
    inference = config.inference
    if inference.engine == "openai":
        return []
    if inference.engine == "vllm":
        return inference.vllm.servers or _uuids(vllm_gpus(config))
    return _uuids(_torch_gpu(inference.device) if inference.engine == "torch" else [])


def learner_devices(config: Config) -> list[str]:
    """A Ray cluster chooses its own GPUs, so those are only numbered."""
    learner, verl = config.learner, config.learner.verl
    if learner.backend == "dummy" or learner.device == "cpu":
        return [CPU]
    if learner.backend == "torch":
        return _uuids(_torch_gpu(learner.device))
    return [f"ray-{rank}" for rank in range(verl.workers * verl.nodes)] if verl.address else _uuids(verl_gpus(config))


def _torch_gpu(device: str) -> list[str]:
    if device.startswith("cpu") or not (gpus := visible_gpus()):
        return []
    import torch  # only the torch engine and back end need it

    return gpus[int(device.partition(":")[2] or 0) :][:1] if torch.cuda.is_available() else []


def _uuids(gpus: list[str]) -> list[str]:
    cards = read_cards() if gpus else []
    return list(dict.fromkeys(card.uuid if (card := card_named(cards, gpu)) else gpu for gpu in gpus)) or [CPU]
