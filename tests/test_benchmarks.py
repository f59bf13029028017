"""The benchmarks' models train as in PyTorch, and the scripts work. No test here looks at a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from adjoin.testing.table import ROWS

SMALL = [
    "mlp:batch=8:widths=(20,16,10)",
    "lstm:batch=2:seq=4:dim=8:vocab=11",
    "cnn:batch=4:side=8:channels=(3,8,16):dtype=f32",
    "gpt-tiny:batch=2:seq=16:dim=32:heads=2:layers=1:vocab=11:dtype=bf16",
]


@pytest.fixture
def script(pytestconfig):
    """Runs a script on the device under test, and returns the lines that it prints."""
    device, torch = pytestconfig.getoption("device"), pytest.importorskip("torch")
    if device != "cpu" and not (device == "cuda" and torch.cuda.is_available()):
        pytest.skip(f"this PyTorch has no device {device}")

    def run(name, *arguments):
        command = [sys.executable, Path(__file__).parent / "benchmarks" / name, device, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return run


def test_losses_follow_pytorch(script):
    assert [line.split()[:2] for line in script("check_losses.py", *SMALL)] == [
        ["ok", name] for name in SMALL
    ]


def test_compare_gives_the_ratio_of_the_times(script):
    (line,) = map(
        json.loads, script("compare.py", SMALL[0], "--json", "--no-eager", "--peers", "torch-eager")
    )
    ms = {result["mode"]: result["ms"] for result in line["results"]}
    assert line["speedups"]["adjoin-compile"]["torch-eager"] == round(
        ms["torch-eager"] / ms["adjoin-compile"], 2
    )


def test_the_sweep_agrees_with_pytorch_on_every_op(script):
    options = ["--json", "--sizes", "tiny", "--modes", "eager", "--rounds", "1", "--budget", "0"]
    names = {json.loads(line)["name"].split()[0] for line in script("sweep.py", *options)}
    assert {row.name for row in ROWS} - names == {"lstm", "gru", "rnn"}
    assert {"LSTM", "GRU", "RNN", "save", "DataLoader"} <= names
