"""What nvidia-smi says of this machine's GPUs."""

import csv
import os
import subprocess
from dataclasses import dataclass

_QUERY = [
    "nvidia-smi",
    "--query-gpu=uuid,name,driver_version,memory.total,memory.free",
    "--format=csv,noheader,nounits",
]


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    driver: str
    total: int | None
    free: int | None
    """In bytes. nvidia-smi does not know them for a GPU that shares the host's memory."""


def read_cards() -> list[Card]:
    """In nvidia-smi's order. Empty if it does not answer."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for row in csv.reader(listing.splitlines(), skipinitialspace=True) if len(row) == 5]
    return [Card(uuid, name, driver, _bytes(total), _bytes(free)) for uuid, name, driver, total, free in rows]


def card_named(cards: list[Card], gpu: str) -> Card | None:
    """The card that an entry of CUDA_VISIBLE_DEVICES means, if that is certain."""
    if not gpu.isdigit():
        return next((card for card in cards if card.uuid.startswith(gpu)), None)
    # Among unlike cards, CUDA puts the fastest first, and nvidia-smi goes by the bus.
    same_order = len({card.name for card in cards}) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return cards[int(gpu)] if same_order and int(gpu) < len(cards) else None


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.isdigit() else None
