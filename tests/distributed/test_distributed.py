"""Jobs of several ranks on this machine. With `--device cuda` they use NCCL, on a card each."""

import functools
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import adjoin as aj

dist = pytest.importorskip("adjoin_distributed")

WORKER = Path(__file__).with_name("worker.py")
ROOT = Path(__file__).parents[2]
RANKS = [1, 2, 4]


@pytest.fixture(scope="module")
def launch(device_under_test):
    """Runs a script on some ranks. One rank is plain `python`."""
    name = device_under_test.name
    if name not in ("cpu", "cuda"):
        pytest.skip(f"there is no transport for {name}")

    def run(ranks, *arguments, **variables):
        if name == "cuda" and ranks > pytest.importorskip("cupy").cuda.runtime.getDeviceCount():
            pytest.skip(f"this needs {ranks} cards")
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        command = [*([mpiexec, "-n", ranks] if ranks > 1 else []), sys.executable, *arguments]
        environment = os.environ | {"MPIEXEC_TIMEOUT": "200"} | variables
        return subprocess.run(
            [*map(str, command)], capture_output=True, text=True, env=environment, timeout=240
        )

    return run


@pytest.fixture(scope="module")
def trained(launch, device_under_test, tmp_path_factory):
    """What each rank found, by the number of ranks."""
    folder = tmp_path_factory.mktemp("ranks")

    @functools.cache
    def findings(ranks):
        if ranks == 2 and device_under_test.name == "cpu":  # for its checkpoint
            findings(4)
        job = launch(ranks, WORKER, device_under_test, folder, "train")
        assert job.returncode == 0, job.stderr
        return [aj.load(folder / f"train-{rank}-of-{ranks}") for rank in range(ranks)]

    return findings


@pytest.fixture(scope="module")
def alone(device_under_test):
    """The same training in this process, with no MPI."""
    with aj.device(device_under_test, seed=0):
        run = runpy.run_path(str(WORKER))["Run"](compiled=False)
        return {"first": run.train(4), "rest": run.train(3)}


def assert_same_run(found, expected):
    np.testing.assert_allclose(found["losses"], expected["losses"], rtol=1e-5)
    for name, parameter in expected["model"].items():
        np.testing.assert_allclose(found["model"][name].numpy(), parameter.numpy(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("ranks", RANKS)
def test_ranks_train_as_one_process_and_stay_identical(ranks, trained, alone):
    found = trained(ranks)
    for part in "first", "rest":
        assert_same_run(found[0][part], alone[part])
        for name, parameter in found[0][part]["model"].items():
            assert all(each[part]["model"][name].tolist() == parameter.tolist() for each in found)
    assert [each["traces"] for each in found] == [2] * ranks  # full batches, and the last


@pytest.mark.parametrize("ranks", RANKS)
def test_each_sample_counts_once(ranks, trained, alone):
    shares = zip(*[each["first"]["seen"] for each in trained(ranks)])
    assert [sorted(np.concatenate(batch)) for batch in shares] == list(map(sorted, alone["first"]["seen"]))


def test_a_checkpoint_of_four_ranks_resumes_on_two(trained, alone):
    four = trained(4)
    for rank, each in enumerate(trained(2)):
        assert_same_run(each["resumed"], alone["rest"])
        assert each["resumed mask"].tolist() == four[rank]["mask"].tolist()


def test_ranks_draw_different_masks(trained):
    assert len({tuple(each["mask"].tolist()) for each in trained(4)}) == 4


def test_totals_and_weights(trained):
    for each in trained(4):
        count, flag, (half, nothing) = each["total"].values()
        assert (count.tolist(), flag.item(), half.tolist()) == ([[6, 6]] * 3, 3, [[6, 6, 6]] * 2)
        assert (count.dtype, flag.dtype, half.dtype, nothing) == (aj.int64, aj.int64, aj.bfloat16, None)
        assert each["weighted"].item() == pytest.approx((1 + 4 + 9) / 6)


def test_buckets_keep_their_order_and_wait_only_for_their_own_gradients(trained):
    waits = trained(1)[0]["overlap"]
    assert waits["collectives"] == [0, 1, 2, 3]  # the header, and a bucket for each layer
    assert waits["products"] == sorted(set(waits["products"]))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "rank 1 failed.*ValueError: a sample is corrupt"),
        ("kill", "signal 9"),
        ("exit", "no space is left.*rank 1 has ended while others go on"),
        ("early", "there is no data.*rank 1 has ended while others go on"),
        ("absent", "a package is missing.*another has ended without joining"),
        ("freeze", "out of step"),
    ],
)
def test_a_rank_that_fails_ends_the_job(how, message, launch, device, tmp_path):
    job = launch(2, WORKER, device, tmp_path, how)
    assert job.returncode != 0
    assert re.search(message, job.stderr + job.stdout, re.DOTALL), job.stderr + job.stdout
    assert list(tmp_path.iterdir()) == []


def test_other_gradients_are_noticed_where_a_step_cannot_raise(launch, device, tmp_path):
    job = launch(2, WORKER, device, tmp_path, "diverge")
    assert job.returncode != 0
    assert re.search(r"rank 1 failed.*in agree.*out of step", job.stderr, re.DOTALL), job.stderr
    for rank in 0, 1:
        assert [p.tolist() for p in aj.load(tmp_path / f"kept-{rank}")] == [[0, 0], [0, 0]]


def test_a_bad_index_on_one_rank_stops_the_update_on_all(launch, device, tmp_path):
    assert launch(2, WORKER, device, tmp_path, "index").returncode == 0
    for rank in 0, 1:
        found = aj.load(tmp_path / f"index-{rank}-of-2")
        assert found["kept"] and "out of range for size 9" in found["error"]


def test_the_example_resumes_and_learns(launch, device, tmp_path):
    example = ROOT / "docs/examples/data_parallel.py", "--device", device, "--checkpoint", tmp_path / "run"
    output = launch(2, *example, "--epochs", 1).stdout + launch(1, *example, "--epochs", 2).stdout
    lines = re.findall(r"epoch (\d) on (\d) ranks: loss (\S+)", output)
    assert [line[:2] for line in lines] == [("1", "2"), ("2", "1")]
    assert float(lines[1][2]) < 0.7 * float(lines[0][2])


MISUSE = """
import pytest
import adjoin as aj
import adjoin_distributed as dist
from adjoin import nn
from adjoin.data import DataLoader

def refused(kind, message, function, *args):
    with pytest.raises(kind, match=message):
        function(*args)

refused(RuntimeError, r"call adjoin_distributed.init", dist.rank)
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    refused(dist.RankError, "4 processes were started, but MPI sees one", dist.init)
dist.init("cpu")
refused(RuntimeError, "already", dist.init)
refused(RuntimeError, "broadcast", dist.average, nn.Linear(2, 2)(aj.ones(2)).sum().backward(), 1)
refused(TypeError, "not float", dist.total, {"loss": 0.5})
refused(ValueError, "at least 0", dist.average, aj.ones(2), -1)
refused(ValueError, "0-d", dist.average, aj.ones(2), aj.ones(2))
refused(aj.DeviceError, "on meta", dist.total, aj.ones(2, device="meta"))
refused(aj.TraceError, "call it outside", aj.compile(dist.barrier))
refused(TypeError, "DataLoader", dist.shard, [1, 2])
refused(TypeError, "a module", dist.broadcast, [1, 2])
assert dist.average(aj.asarray(float("nan")), 0).item() == 0
"""


def test_misuse_is_named(launch):
    job = launch(1, "-c", MISUSE)
    assert job.returncode == 0, job.stderr
