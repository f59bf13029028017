"""The generator and its distributions. The conformance suite fixes each op's exact numbers."""

import numpy as np
import pytest

import adjoin as aj
from adjoin.ops import philox
from adjoin.ops.activations import dropout
from adjoin.ops.attention import scaled_dot_product_attention
from adjoin.testing.accuracy import assert_close
from adjoin.testing.plugin import open_device
from adjoin.testing.table import random as reference

COUNT = 100_000


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    position, draw, seed = aj.asarray(np.array(counter + key, "<u4").view("<i8"))
    assert [word.item() for word in philox.philox(position, draw, seed)] == expected
    assert reference.philox(counter, key) == expected


def draws():
    unused = aj.random.uniform(3)
    x = aj.random.uniform((2, 5)).T
    return [aj.random.randint(0, 1000, unused.shape), x, dropout(x), aj.random.permutation(6)]


def listed(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("seed", [1, -1, 2**63 + 5])
def test_a_seed_gives_the_same_numbers_on_every_backend_eager_or_compiled(device, seed):
    runs = []
    for where, function in (open_device("reference"), draws), (device, draws), (device, aj.compile(draws)):
        with aj.device(where, seed=seed):
            runs.append([listed(function()) for _ in range(3)])
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1] != runs[0][2]


def test_seeds_and_draws_give_unrelated_numbers(device):
    numbers = []
    for seed in 0, 1, 2**32:
        aj.device(device, seed=seed)
        numbers += aj.random.randint(0, 2**62, 100).tolist() + aj.random.randint(0, 2**62, 100).tolist()
    assert len(set(numbers)) == 600


def test_a_saved_state_continues_anywhere(device):
    draws()
    state = device.rng_state()
    expected = listed(draws())
    for where in device, device, open_device("reference"):
        where.set_rng_state(state)
        with where:
            assert listed(draws()) == expected


def test_each_device_has_its_own_generator(device):
    before = device.rng_state().tolist()
    aj.random.normal(3, device=aj.device(open_device("reference"), seed=5))
    assert device.rng_state().tolist() == before


def assert_frequencies(outcomes, probabilities):
    """To five standard deviations."""
    p = np.array(probabilities)
    counts = np.bincount(np.ravel(outcomes), minlength=len(p))
    assert (np.abs(counts - COUNT * p) <= 5 * np.sqrt(COUNT * p * (1 - p))).all()


def test_distributions():
    assert_frequencies(aj.floor(aj.random.uniform(COUNT) * 4).astype(aj.int64), [0.25] * 4)
    assert_frequencies(aj.random.randint(-1, 2, COUNT) + 1, [1 / 3] * 3)
    assert_frequencies(aj.random.bernoulli(0.1, COUNT), [0.9, 0.1])
    assert_frequencies(dropout(aj.ones(COUNT), 0.2) == 1.25, [0.2, 0.8])
    normal = np.digitize(aj.random.normal(COUNT), [-2, 0, 1])
    assert_frequencies(normal, [0.02275, 0.47725, 0.34134, 0.15866])
    logits = aj.broadcast_to(aj.log(aj.asarray([1.0, 0, 3])), (COUNT, 3))
    assert_frequencies(aj.random.categorical(logits), [0.25, 0, 0.75])
    assert_frequencies(aj.random.categorical(aj.full((COUNT, 2), 1e8)), [0.5, 0.5])


@pytest.mark.parametrize("dtype", [aj.float16, aj.bfloat16], ids=str)
def test_a_uniform_number_is_never_rounded_up_to_one(dtype):
    assert 0.99 < aj.random.uniform(COUNT, dtype=dtype).max().item() < 1


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 2**63, aj.int64), (-(2**63), 2**63, aj.int64), (2**63, 2**64, aj.uint64), (0, 2**64, aj.uint64)],
)
def test_randint_reaches_the_ends_of_its_dtype(low, high, dtype):
    numbers = aj.random.randint(low, high, 100, dtype=dtype).tolist()
    assert {(number - low) * 2 // (high - low) for number in numbers} == {0, 1}


def test_randint_takes_narrow_tensors_as_bounds():
    low, high = aj.asarray([-100, 100], dtype=aj.int8)
    assert set(aj.random.randint(low, high, COUNT).tolist()) == set(range(-100, 100))
    low, high = aj.asarray([5, 2], dtype=aj.uint8)
    with pytest.raises(IndexError, match="randint"):
        aj.random.randint(low, high).item()


def test_attention_drops_weights(device):
    q, identity = aj.zeros((6, 4)), aj.eye(6)
    weights = scaled_dot_product_attention(q, q, identity, dropout_p=0.25)
    aj.device(device, seed=0)
    assert_close(weights, dropout(aj.full((6, 6), 1 / 6), 0.25).numpy())


def test_streams_of_one_seed_or_state_differ(device, monkeypatch):
    first = aj.random.uniform(4).tolist()
    state, second = device.rng_state(), aj.random.uniform(4).tolist()
    monkeypatch.setattr(device, "rng_stream", 3)
    device.seed(0)
    others = [aj.random.uniform(4).tolist() for _ in range(2)]
    assert not {*first, *second} & {*others[0], *others[1]}
    device.set_rng_state(state)
    assert aj.random.uniform(4).tolist() == others[1]
