"""The conformance suite that ships with core, and checks of the suite itself."""

import dataclasses

import numpy as np
import pytest

import adjoin as aj
from adjoin.testing import test_ops as suite
from adjoin.testing.accuracy import assert_close
from adjoin.testing.table import ROWS
from adjoin.testing.test_contract import *  # noqa: F403
from adjoin.testing.test_faults import *  # noqa: F403
from adjoin.testing.test_ops import *  # noqa: F403

NOT_OPS = {"allow_tf32", "autocast", "compile", "device", "devices", "grad", "kernel", "no_grad"}
NOT_OPS |= {"detect_nan", "load", "profile", "save", "value_and_grad"}
NOT_OPS |= {"broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type"}
NOT_OPS |= {"checkpoint", "custom_gradient", "from_dlpack", "allow_host_fallback", "raw_kernel", "record"}
BY_NAME = {row.name: row for row in ROWS}


@pytest.mark.parametrize("module", ["adjoin", "adjoin.linalg", "adjoin.random", "adjoin.nn.functional"])
def test_every_public_op_has_a_row(module):
    namespace = pytest.importorskip(module)
    members = {name: getattr(namespace, name) for name in namespace.__all__}
    ops = {name for name, member in members.items() if callable(member) and not isinstance(member, type)}
    assert ops - NOT_OPS - set(BY_NAME) == set()


def with_function(name, function):
    """The first float32 case of a row, with another function in the op's place."""
    row = dataclasses.replace(BY_NAME[name], function=function)
    return next(case for case in row.cases() if case.dtype is aj.float32)


def test_the_suite_notices_a_product_with_10_bits():
    def coarse(a, b):
        return a.astype(aj.float16).astype(aj.float32) @ b

    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        suite.test_values(with_function("matmul", coarse))


def test_the_suite_notices_one_wrong_element_in_a_large_gradient():
    def leaky(x):
        return aj.where(aj.arange(x.size).reshape(x.shape) == 1234, aj.exp(x).detach(), aj.exp(x))

    suite.test_values(with_function("exp", leaky))
    with pytest.raises(AssertionError, match="the gradient for operand 0"):
        suite.test_gradients(with_function("exp", leaky))


def test_the_suite_notices_a_wrong_second_derivative():
    def linearised(x):
        y = aj.tanh(x).detach()
        return y + (1 - y * y) * (x - x.detach())

    suite.test_gradients(with_function("tanh", linearised))
    with pytest.raises(AssertionError, match="the gradient for operand 0"):
        suite.test_second_gradients(with_function("tanh", linearised))


LAYERS = ["adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "conv2d", "cross_entropy", "embedding", "gelu"]
LAYERS += ["layer_norm", "linear", "max_pool2d", "mse_loss", "rms_norm", "scaled_dot_product_attention"]


@pytest.mark.parametrize("name", LAYERS)
def test_the_references_agree_with_pytorch(name):
    torch = pytest.importorskip("torch")

    def call(*args, **kwargs):
        args = [torch.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        if name.endswith("_norm") and isinstance(args[1], int):
            args[1] = [args[1]]
        return getattr(torch.nn.functional, name)(*args, **kwargs).numpy()

    case = with_function(name, BY_NAME[name].function)
    pytorch = case._replace(row=dataclasses.replace(case.row, reference=call))
    arrays = case.arrays()
    assert_close(aj.asarray(case.expected(arrays)[0], device="cpu"), pytorch.expected(arrays)[0])
