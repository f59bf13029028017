"""A wrong shape, dtype or device raises before anything runs, naming the op and the operands."""

import numpy as np
import pytest

import adjoin as aj
from adjoin.testing.reference import ReferenceBackend
from adjoin.testing.table import ROWS

F = pytest.importorskip("adjoin.nn.functional")


class Idle(ReferenceBackend):
    """Fails a test in which a kernel runs."""

    def link(self, program, fixed):
        return lambda buffers: pytest.fail(f"{program.steps[0].label} ran before the error")


@pytest.fixture(autouse=True)
def idle(device):
    with aj.Device("idle", Idle()) as found:
        yield found


def t(*shape, dtype=aj.float32):
    return aj.asarray(np.zeros(shape), dtype=dtype)


def ints(*shape):
    return t(*shape, dtype=aj.int64)


SHAPES = [
    (lambda: t(2, 3) + t(4), "add", "(2, 3)", "(4,)"),
    (lambda: t(32, 10) @ t(20, 5), "matmul", "(32, 10) @ (20, 5)", "needs 10 rows"),
    (lambda: t(32, 10, dtype=aj.float16) @ t(20, 5), "matmul", "(32, 10) @ (20, 5)"),
    (lambda: t(2, 3, 4) @ t(5, 4, 3), "matmul", "(2, 3, 4)", "(5, 4, 3)"),
    (lambda: t() @ t(3), "matmul", "() @ (3,)"),
    (lambda: t(2, 3).reshape(4, -1), "reshape", "(2, 3)", "(4, -1)"),
    (lambda: t(2, 3).permute(0), "permute_dims", "(2, 3)"),
    (lambda: t(2, 3).squeeze(0), "squeeze", "(2, 3)"),
    (lambda: t(2, 3, 4).T, "T", "(2, 3, 4)", "mT"),
    (lambda: t(2, 3).sum(2), "sum", "axis 2", "2 dimensions"),
    (lambda: t(2, 3).mean((0, -2)), "mean", "twice"),
    (lambda: t(0, 3).max(0), "max", "(0, 3)"),
    (lambda: t(0).argmin(), "argmin", "(0,)"),
    (lambda: aj.zeros((2, -1)), "zeros", "(2, -1)"),
    (lambda: aj.arange(0, 5, 0), "arange", "steps of 0"),
    (lambda: aj.broadcast_to(t(2, 3), (3,)), "broadcast_to", "(2, 3)", "(3,)"),
    (lambda: aj.concat([t(2, 3), ints(2, 4)]), "concat", "(2, 3)", "(2, 4)"),
    (lambda: aj.stack([t(2), ints(3)]), "stack", "(2,)", "(3,)"),
    (lambda: aj.split(t(5), 2), "split", "(5,)"),
    (lambda: aj.pad(t(2, 3), [(1, 1)]), "pad", "(2, 3)"),
    (lambda: aj.take_along_axis(t(2, 3), ints(3)), "take_along_axis", "(2, 3)", "(3,)"),
    (lambda: aj.take_along_axis(t(2, 3), ints(4, 1)), "take_along_axis", "(2, 3)", "(4, 1)"),
    (lambda: aj.dynamic_slice(t(3), 0, 4), "dynamic_slice", "(3,)"),
    (lambda: t(2, 3)[ints(2), ints(3)], "index", "(2,)", "(3,)"),
    (lambda: t(2, 3).__setitem__(ints(2), t(4)), "assignment", "(4,)", "(2, 3)"),
    (lambda: aj.random.categorical(t(2, 3), axis=2), "categorical", "axis 2"),
    (lambda: aj.random.categorical(t(2, 0)), "categorical", "(2, 0)"),
    (lambda: aj.random.bernoulli(t(2, 3), (3,)), "bernoulli", "(2, 3)", "(3,)"),
    (lambda: aj.random.randint(3, 3), "randint", "3"),
    (lambda: F.linear(t(2, 3), t(4, 5)), "linear", "(2, 3)", "(4, 5)"),
    (lambda: F.linear(t(2, 3), t(4, 3), t(3)), "linear", "(3,)", "(4, 3)"),
    (lambda: F.conv2d(t(1, 3, 8, 8), t(4, 2, 3, 3)), "conv2d", "(1, 3, 8, 8)", "(4, 2, 3, 3)"),
    (lambda: F.conv2d(t(1, 3, 8, 8), t(4, 2, 2, 2), padding="same"), "conv2d", "(1, 3, 8, 8)"),
    (lambda: F.conv2d(t(1, 3, 2, 8), t(4, 3, 3, 3)), "conv2d", "(1, 3, 2, 8)", "(3, 3)"),
    (lambda: F.max_pool2d(t(8, 8), 2), "max_pool2d", "(8, 8)"),
    (lambda: F.layer_norm(t(2, 3), 4), "layer_norm", "(2, 3)", "(4,)"),
    (lambda: F.layer_norm(t(2, 3), 3, None, t(4)), "layer_norm", "(2, 3)", "(4,)"),
    (lambda: F.batch_norm(t(2, 3), t(4), t(4)), "batch_norm", "(2, 3)", "(4,)"),
    (lambda: F.batch_norm(t(1, 3), None, None, training=True), "batch_norm", "(1, 3)"),
    (lambda: F.embedding(ints(2), t(4, 3), padding_idx=4), "embedding", "padding_idx 4", "(4, 3)"),
    (lambda: F.cross_entropy(t(2, 3), ints(3)), "cross_entropy", "(2, 3)", "(3,)"),
    (lambda: F.cross_entropy(t(2, 3, 3), ints(2, 3)), "cross_entropy", "(2, 3, 3)", "axis=-1"),
    (lambda: F.mse_loss(t(2, 1), t(2)), "mse_loss", "(2, 1)", "(2,)"),
    (lambda: F.scaled_dot_product_attention(t(2, 3), t(4, 5), t(4, 5)), "attention", "(2, 3)", "(4, 5)"),
    (lambda: F.scaled_dot_product_attention(t(2, 3), t(4, 3), t(4, 5), t(4, 2)), "attention", "(2, 4)"),
    (lambda: t(2).item(), "(2,)", "tolist"),
    (lambda: aj.asarray([1.0, 2.0], requires_grad=True).backward(), "backward", "(2,)", "upstream"),
    (lambda: aj.asarray([1.0, 2.0], requires_grad=True).backward(t(3)), "backward", "(2,)", "(3,)"),
]

TYPES = [
    (lambda: t(2) & t(2), "bitwise_and", "float32[2]"),
    (lambda: -t(2, dtype=aj.bool), "negative", "bool[2]"),
    (lambda: t(2, dtype=aj.uint64) + ints(2), "add", "uint64[2]", "int64[2]"),
    (lambda: aj.concat([t(2, dtype=aj.uint64), ints(2)]), "concat", "uint64", "int64"),
    (lambda: aj.where(t(2), 1, 0), "where", "float32[2]", "bool"),
    (lambda: t(2) + np.ones(2), "add", "ndarray", "aj.asarray"),
    (lambda: np.ones(2) * t(2), "multiply", "ndarray", "aj.asarray"),
    (lambda: aj.exp(1.0), "exp", "aj.asarray"),
    (lambda: t(2).astype(np.float16), "astype", "aj.float32"),
    (lambda: t(2).to(aj.float16), "astype(aj.float16)"),
    (lambda: aj.zeros(2.5), "zeros", "2.5"),
    (lambda: aj.asarray(["a"]), "asarray", "list"),
    (lambda: aj.asarray(np.ones(2, complex), dtype=aj.float32), "asarray", "ndarray"),
    (lambda: aj.asarray([1], requires_grad=True), "requires_grad", "int64"),
    (lambda: t(3)[t(2)], "index", "float32[2]"),
    (lambda: t(3)[1.0], "index", "1.0"),
    (lambda: F.linear(t(2, 3, dtype=aj.float64), t(4, 3)), "linear", "float64[2, 3]", "float32[4, 3]"),
    (lambda: F.conv2d(ints(1, 1, 3, 3), t(1, 1, 1, 1)), "conv2d", "int64[1, 1, 3, 3]"),
    (lambda: F.dropout(t(2), t()), "dropout", "expected a Python number"),
    (
        lambda: F.scaled_dot_product_attention(*[t(2, 2)] * 3, scale=t()),
        "attention",
        "scale",
        "Python number",
    ),
    (lambda: F.rms_norm(t(2), 2, eps=t()), "eps", "Python number"),
    (lambda: F.softmax(ints(3)), "softmax", "int64[3]"),
    (lambda: F.embedding(t(2), t(4, 3)), "embedding", "float32[2]"),
    (lambda: F.cross_entropy(t(2, 3), t(2)), "cross_entropy", "float32[2]"),
    (lambda: aj.random.normal(2, dtype=aj.int32), "normal", "int32"),
    (lambda: aj.autocast(aj.float32).__enter__(), "autocast", "bfloat16"),
    (lambda: aj.asarray(1.0, requires_grad=True).backward(1.0), "backward", "aj.asarray"),
]

INDICES = [
    (lambda: t(2, 3)[0, 3], "index 3", "size 3"),
    (lambda: t(2, 3)[0, 0, 0], "too many", "(2, 3)"),
    (lambda: t(2, 3)[t(3, dtype=aj.bool)], "mask of shape (3,)", "(2, 3)"),
    (lambda: t(0)[ints(1)], "size 0"),
]


@pytest.mark.parametrize(
    ("kind", "call", "parts"),
    [
        pytest.param(kind, call, parts, id=parts[0])
        for kind, cases in [(ValueError, SHAPES), (TypeError, TYPES), (IndexError, INDICES)]
        for call, *parts in cases
    ],
)
@pytest.mark.parametrize("low", [None, aj.bfloat16])
def test_a_wrong_operand_is_named(kind, call, parts, low):
    with aj.autocast(low), pytest.raises(kind) as raised:
        call()
    assert [part for part in parts if part not in str(raised.value)] == []


def test_a_number_that_does_not_fit_is_refused():
    with pytest.raises(OverflowError, match=r"add\(int8\[2\], 300\)"):
        t(2, dtype=aj.int8) + 300
    with pytest.raises(OverflowError, match="no integer type"):
        aj.asarray([2**63, -1])
    with pytest.raises(ValueError, match="elements"):
        aj.zeros((2**40, 2**40))


FIRST_CASES = [next(case for case in row.cases() if case.thorough) for row in ROWS]
SPELLINGS = {"getitem": "index", "setitem": "index|assignment"}


@pytest.mark.parametrize("case", [case for case in FIRST_CASES if len(case.arrays()) > 1], ids=str)
def test_mixing_devices_names_the_op_and_both(case):
    arrays, name = case.arrays(), SPELLINGS.get(case.row.name, case.row.name)
    for moved in range(len(arrays)):
        tensors = [aj.asarray(x, device="meta" if i == moved else None) for i, x in enumerate(arrays)]
        with pytest.raises(aj.DeviceError, match=rf"^({name}): (?=.* on meta)(?=.* on idle)"):
            case.run(tensors)


@pytest.mark.parametrize(
    "case",
    [case for case in FIRST_CASES if case.arrays() and case.row.name not in (*SPELLINGS, "asarray")],
    ids=str,
)
def test_numpy_arrays_are_refused_with_the_fix(case):
    with pytest.raises(TypeError, match=rf"^{case.row.name}: .*aj\.asarray"):
        case.run(case.arrays())


@pytest.mark.parametrize(
    ("habit", "spelling"),
    [("grad", "loss.backward()"), ("cuda", 'x.to("cuda")'), ("view", "x.reshape"), ("data", "p.detach()")],
)
def test_pytorch_habits_show_the_spelling(habit, spelling):
    for use in getattr, lambda x, name: setattr(x, name, None):
        with pytest.raises(AttributeError) as raised:
            use(t(2), habit)
        assert spelling in str(raised.value)
