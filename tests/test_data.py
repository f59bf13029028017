"""The data loader: order, collation and resuming."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

import adjoin as aj
from adjoin.data import DataLoader, collate

SOURCES = {
    "arrays": lambda: (np.arange(10), np.arange(10, dtype="f4") / 2),
    "tensors": lambda: (aj.arange(10), aj.arange(10) / 2),
    "samples": lambda: [(i, i / 2) for i in range(10)],
}


def labels(batches):
    return [x.tolist() for x, _ in batches]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_each_epoch_has_every_sample_once_in_an_order_from_the_seed(source, workers, device):
    loader = DataLoader(SOURCES[source](), 4, shuffle=True, seed=1, num_workers=workers)
    first, second = list(loader), list(loader)
    assert [len(x) for x, _ in first] == [4, 4, 2] and len(loader) == 3
    assert sorted(aj.concat([x for x, _ in first]).tolist()) == list(range(10))
    for x, y in first:
        assert (x.dtype, y.dtype, y.device, (y * 2).tolist()) == (aj.int64, aj.float32, device, x.tolist())
    assert labels(first) != labels(second)
    assert labels(first) == labels(DataLoader(SOURCES["arrays"](), 4, shuffle=True, seed=1))


def test_batches_that_span_several_chunks_are_whole_and_the_users_own():
    data = np.arange(1000 * 3, dtype="f4").reshape(1000, 3)
    seen = []
    for x in DataLoader(data, 7):
        seen.append(x.numpy())
        x[...] = -1
    np.testing.assert_array_equal(np.concatenate(seen), data)


def test_in_order_without_the_last_few():
    loader = DataLoader({"x": np.arange(5)}, 2, drop_last=True)
    assert [batch["x"].tolist() for batch in loader] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("stop", [1, 3, 4])
def test_a_saved_position_resumes_at_the_next_batch(stop, tmp_path):
    loader, resumed = (DataLoader(SOURCES["samples"](), 4, shuffle=True, num_workers=1) for _ in range(2))
    seen = []
    for _ in range(3):
        for x, _ in loader:
            seen.append(x.tolist())
            if len(seen) == stop:
                aj.save(tmp_path / "state", loader.state_dict())
    resumed.load_state_dict(aj.load(tmp_path / "state"))
    assert [batch for _ in range(resumed.epoch, 3) for batch in labels(resumed)] == seen[stop:]


def test_an_abandoned_epoch_is_not_continued():
    loader = DataLoader(SOURCES["arrays"](), 4)
    next(iter(loader))
    assert len(list(loader)) == 3


class Sentence(NamedTuple):
    tokens: list
    name: str


def test_padding_to_a_multiple():
    data = [Sentence([1, 2, 3, 4, 5], "a"), Sentence([], "b"), Sentence([6], "c")]
    first, second = DataLoader(
        data, 2, collate_fn=functools.partial(collate, pad_to_multiple=4, pad_value=-1)
    )
    assert first.tokens.tolist() == [[1, 2, 3, 4, 5, -1, -1, -1], [-1] * 8]
    assert (first.tokens.dtype, first.name, second.tokens.shape) == (aj.int64, ["a", "b"], (1, 4))


def test_an_error_in_a_worker_reaches_the_loop():
    class Broken:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            raise OSError(f"sample {index} is unreadable")

    with pytest.raises(OSError, match="sample 0"):
        list(DataLoader(Broken(), 2, num_workers=2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DataLoader((np.zeros(3), np.zeros(4))), r"differ in length: \[3, 4\]"),
        (lambda: list(DataLoader([[1], [1, 2]], 2)), "pad_to_multiple"),
        (lambda: list(DataLoader([{"a": 1}, {"b": 1}], 2)), "keys"),
        (lambda: collate([[np.zeros(2), 1]]), "as a tuple or a dict"),
        (lambda: collate([[True]], pad_to_multiple=2, pad_value=-100), "-100 does not fit bool"),
        (lambda: collate([np.ones(1, "u1")], pad_to_multiple=2, pad_value=-1), "-1 does not fit uint8"),
        (lambda: DataLoader([1], 0), "batch_size"),
        (lambda: DataLoader([1], seed=-1), "seed"),
        (lambda: DataLoader([1, 2]).load_state_dict(DataLoader([1]).state_dict()), "'length': 1"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize(
    "data",
    [
        (np.arange(3), [3, 4, 5]),
        ([0, 1, 2], range(3, 6)),
        ((0, 3), (1, 4), (2, 5)),
    ],
    ids=["an array and a list", "no array", "whole samples"],
)
def test_a_tuple_holds_columns_or_samples(data):
    assert [(x.tolist(), y.tolist()) for x, y in DataLoader(data, 2)] == [([0, 1], [3, 4]), ([2], [5])]


def test_a_dict_of_lists():
    (batch,) = DataLoader({"tokens": [[1, 2], [3, 4]], "name": ["a", "b"]}, 2)
    assert (batch["tokens"].tolist(), batch["name"]) == ([[1, 2], [3, 4]], ["a", "b"])


def test_columns_are_read_by_position_and_not_by_label():
    class Series:
        iloc = ()

        def __len__(self):
            return 2

        def __getitem__(self, label):
            return {1: 10, 0: 20}[label]

        def to_numpy(self):
            return np.array([10, 20])

    ((_, y),) = DataLoader((np.arange(2), Series()), 2)
    assert y.tolist() == [10, 20]


def test_collate_fn_applies_to_arrays_and_may_give_a_list(device):
    def scaled(samples):
        x, y = collate(samples)
        return [x * 10, y]

    ((x, y),) = DataLoader((np.arange(2), np.arange(2)), 2, collate_fn=scaled)
    assert (x.tolist(), y.tolist(), x.device) == ([0, 10], [0, 1], device)


def test_pytorch_tensors_as_columns_and_batches(device):
    torch = pytest.importorskip("torch")
    for join in collate, torch.utils.data.default_collate:
        ((x, y),) = DataLoader((torch.ones(2, 1), torch.arange(2)), 2, collate_fn=join)
        assert (x.tolist(), y.tolist(), y.device) == ([[1], [1]], [0, 1], device)


def test_whole_numbers_among_floats_stay_float32():
    batch = collate([(1, [0, 1]), (0.5, [0.5, 2])])
    assert [(field.dtype, field.tolist()) for field in batch] == [
        ("f4", [1, 0.5]),
        ("f4", [[0, 1], [0.5, 2]]),
    ]


def test_by_default_the_order_follows_the_seed_of_the_device(device):
    def order(seed):
        device.seed(seed)
        return labels(DataLoader(SOURCES["arrays"](), 10, shuffle=True))

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("kind", [np.asarray, aj.asarray, list], ids=["array", "tensor", "list"])
@pytest.mark.parametrize(("length", "last"), [(14, 3), (15, 1), (17, 1), (19, 2), (20, 3)])
def test_shards_share_out_each_batch(kind, length, last):
    """`last` shards share the last batch, since batch norm needs two samples."""
    data = {"x": kind(range(length)), "name": np.arange(length).astype(str)}
    whole, *shards = (
        list(DataLoader(data, 7, shuffle=True, seed=1, shard=shard))
        for shard in [(0, 1), (0, 3), (1, 3), (2, 3)]
    )
    for i, shard in enumerate(shards):
        parts = [slice(i, None, 3)] * (len(whole) - 1) + [slice(i, None, last) if i < last else slice(0)]
        assert [batch["x"].tolist() for batch in shard] == [b["x"].tolist()[p] for b, p in zip(whole, parts)]
        assert [list(batch["name"]) for batch in shard] == [list(b["name"])[p] for b, p in zip(whole, parts)]


def test_every_shard_needs_a_sample_of_a_full_batch():
    with pytest.raises(ValueError, match="batches of 2 have no shard 0 of 3"):
        list(DataLoader(np.arange(8), 2, shard=(0, 3)))


def test_an_epoch_without_batches_ends():
    loader = DataLoader(np.arange(3), 4, drop_last=True)
    assert (list(loader), loader.epoch) == ([], 1)


def test_an_epoch_cannot_be_resumed_in_another_order():
    shuffled, ordered = (DataLoader(np.arange(8), 2, shuffle) for shuffle in (True, False))
    next(iter(shuffled))
    with pytest.raises(ValueError, match="shuffle=True"):
        ordered.load_state_dict(shuffled.state_dict())
