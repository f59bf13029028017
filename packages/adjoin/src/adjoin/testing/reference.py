"""A backend on the IR's evaluator, for tests to compare with."""

from adjoin.backend import Backend
from adjoin.backend.evaluator import Array
from adjoin.backend.host import OnHost


class ReferenceBackend(OnHost, Backend):
    def allocate(self, size: int) -> Array:
        buffer = super().allocate(size)
        buffer.fill(0xFF)  # NaN in every float type, so that stray reads show
        return buffer
