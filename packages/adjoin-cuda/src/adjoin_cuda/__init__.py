"""adjoin's backend for NVIDIA cards."""

from adjoin_cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
