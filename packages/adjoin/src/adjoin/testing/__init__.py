"""`gradcheck`, the conformance suite, and the reference backend.

`adjoin.testing.table` has a row for each op: samples, and what NumPy makes of them in float64. The tests
made from it are the same on every device, and run from the installed package:

    python -m adjoin conformance DEVICE
"""

from adjoin.testing.gradients import gradcheck

__all__ = ["gradcheck"]
