"""The conformance suite that ships with core, and checks of the suite itself."""

import pytest

from adjoin.testing.table import ROWS
from adjoin.testing.test_ops import *  # noqa: F403

NOT_OPS = {"allow_tf32", "autocast", "compile", "device", "devices", "grad", "kernel", "no_grad"}
NOT_OPS |= {"load", "profile", "save", "value_and_grad"}


@pytest.mark.parametrize("module", ["adjoin", "adjoin.random", "adjoin.nn.functional"])
def test_every_public_op_has_a_row(module):
    namespace = pytest.importorskip(module)
    members = {name: getattr(namespace, name) for name in namespace.__all__}
    ops = {name for name, member in members.items() if callable(member) and not isinstance(member, type)}
    assert ops - NOT_OPS - {row.name for row in ROWS} == set()
