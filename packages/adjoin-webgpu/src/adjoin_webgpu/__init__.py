"""adjoin's device `webgpu`: generated WGSL, run through wgpu on Vulkan, Metal or Direct3D 12."""

from adjoin_webgpu.backend import WebGpuBackend

__all__ = ["WebGpuBackend"]
