"""The machine's adapters: which there are, how fast, and what generated code may assume of one."""

import wgpu

from adjoin_webgpu.codegen import Target

_KINDS = {"DiscreteGPU": (50, 128), "IntegratedGPU": (20, 32), "CPU": (1, 8)}
"""The speed of each kind of adapter, and about how many workgroups keep it busy: WebGPU does not tell."""
_UNKNOWN = 5, 32
"""An adapter of no stated kind may well be software, so it too ranks below the CPU."""


def _kind(adapter: wgpu.GPUAdapter) -> tuple[int, int]:
    return _KINDS.get(adapter.info["adapter_type"], _UNKNOWN)


def speed(adapter: wgpu.GPUAdapter) -> int:
    return _kind(adapter)[0]


def find(index: int) -> wgpu.GPUAdapter:
    """The adapter of that rank, fastest first. One that several APIs reach counts once."""
    found = [each for each in wgpu.gpu.enumerate_adapters_sync() if "OpenGL" not in each.info["backend_type"]]
    if not found:
        raise RuntimeError(
            "there is no Vulkan, Metal or Direct3D 12 adapter; install the GPU's driver, and on Linux the "
            "Vulkan loader (Debian's libvulkan1; its mesa-vulkan-drivers serve AMD, Intel and no GPU at all)"
        )
    found.sort(key=lambda each: (-speed(each), each.info["backend_type"] == "D3D12"))
    found = [each for each in found if each.info["backend_type"] == found[0].info["backend_type"]]
    if index >= len(found):
        listed = "; ".join(f"webgpu:{i} is {each.summary}" for i, each in enumerate(found))
        raise ValueError(f"there is no adapter {index}: {listed}")
    return found[index]


def target(device: wgpu.GPUDevice) -> Target:
    return Target(
        processors=_kind(device.adapter)[1],
        shared=device.limits["max-compute-workgroup-storage-size"],
        # Mesa's software driver ends longer loops without a word.
        trips=60_000 if device.adapter.info["adapter_type"] == "CPU" else 2**31,
    )
