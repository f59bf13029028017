"""Runs hand-built kernels on a backend, and compares them with the NumPy evaluator."""

import numpy as np
import pytest

from adjoin.backend import Kernel, Program, Ref, Step, dtypes
from adjoin.testing.reference import ReferenceBackend

MARGIN = 256
"""Bytes after each buffer, in which a stray write shows."""


class Runner:
    def __init__(self, backend, generic):
        self.backend, self.generic = backend, generic

    def program(self, work, arrays):
        refs = tuple(Ref(slot, 0) for slot in range(len(arrays)))
        stored = {store.access.buffer for store in work.stores} if isinstance(work, Kernel) else {0}
        step = Step(work, refs, tuple(ref.slot in stored for ref in refs), (), "test")
        return Program((step,), tuple(array.nbytes for array in arrays), self.generic)

    def run(self, work, arrays, backend=None):
        """The contents of the buffers after `work`."""
        backend = backend or self.backend
        if any(dtypes.from_numpy(array.dtype) not in backend.dtypes for array in arrays):
            pytest.skip("this target lacks a dtype")
        margin = np.full(MARGIN, 0xFF, np.uint8)
        contents = [np.concatenate([array.reshape(-1).view(np.uint8), margin]) for array in arrays]
        buffers = [backend.allocate(len(data)) for data in contents]
        for buffer, data in zip(buffers, contents):
            backend.upload(buffer, data)
        backend.link(self.program(work, arrays), {})(buffers)
        for buffer, data in zip(buffers, contents):
            backend.download(buffer, data)
            assert (data[-MARGIN:] == margin).all()
        return [data[:-MARGIN].view(a.dtype).reshape(a.shape) for data, a in zip(contents, arrays)]

    def check(self, work, arrays, tolerance=0.0):
        """`tolerance` is relative to the largest finite result in each buffer."""
        for got, wanted in zip(self.run(work, arrays), self.run(work, arrays, ReferenceBackend())):
            if dtypes.from_numpy(got.dtype).is_float:
                got, wanted = got.astype(np.float64), wanted.astype(np.float64)
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(got, wanted)
