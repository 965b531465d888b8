"""A verl platform for machines with no accelerator. verl loads it through VERL_USE_EXTERNAL_MODULES."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


def _always(value: Any) -> Any:
    return staticmethod(lambda *_, **__: value)


# What verl asks of `torch.cuda`.
_DEVICE = SimpleNamespace(
    **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], _always(0)),
    mem_get_info=_always((0, 0)),
    empty_cache=_always(None),
    get_device_name=_always("CPU"),
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)


@PlatformRegistry.register("cpu")
class CpuPlatform(PlatformBase):  # type: ignore[misc]
    device_name = vendor_name = "cpu"
    device_module = _DEVICE

    # verl hands this to `Tensor.to`, where a number would mean a GPU.
    current_device = _always("cpu")
    is_available, is_ipc_supported = _always(True), _always(False)
    device_count, get_device_capability = _always(1), _always((None, None))
    communication_backend_name = _always("gloo")
    visible_devices_envvar = _always("CUDA_VISIBLE_DEVICES")
    ray_resource_name, ray_noset_envvars = _always("CPU"), _always(())
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    nvtx_range = _always(nullcontext())
    set_device = synchronize = empty_cache = set_allocator_settings = _always(None)
    profiler_start = profiler_stop = cudart = _always(None)
