"""A cache that was filled elsewhere, by `precompile` or by a run, and is now read-only."""

import os
import shutil
import subprocess
import sys

import pytest

from adjoin.__main__ import main

EAGER = """
import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F

with aj.device("cpu", seed=0) as device:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    x, y = aj.random.normal((128, 784)), aj.random.randint(0, 10, 128)
opt = optim.AdamW(model.parameters())

def step():
    loss = F.cross_entropy(model(x), y)
    opt.step(loss.backward())
    return loss

losses = [step().item() for _ in range(2)]
"""
COMPILED = EAGER + "losses.append(aj.compile(step)().item())\n"


def python(cache, *args, **variables):
    environment = os.environ | {"ADJOIN_CACHE": str(cache)} | variables
    return subprocess.check_output([sys.executable, *args], env=environment, text=True)


def start(cache, program, **variables):
    """How many kernels a new process compiles, and its losses."""
    output = python(cache, "-c", program + "print(device.backend.jit.compilations, *losses)", **variables)
    compilations, *losses = output.split()
    return int(compilations), losses


def shipped(cache):
    copy = shutil.copytree(cache, cache.with_name("shipped"))
    shutil.rmtree(cache)
    for path in [*copy.rglob("*"), copy]:
        path.chmod(0o555)
    return copy


def test_a_start_on_the_copied_cache_of_a_run_compiles_nothing(tmp_path):
    compilations, losses = start(tmp_path / "cache", COMPILED, PYTHONHASHSEED="1")
    assert compilations > 20
    assert start(shipped(tmp_path / "cache"), COMPILED, PYTHONHASHSEED="2") == (0, losses)


def test_a_start_on_a_precompiled_cache_compiles_nothing(tmp_path):
    command = "-m", "adjoin", "precompile", "cpu", f"--cache={tmp_path / 'cache'}"
    output = python(tmp_path / "unused", *command, ADJOIN_THREADS="1")
    assert f"added {len([*tmp_path.glob('cache/cpu/*')])} files" in output
    assert start(shipped(tmp_path / "cache"), EAGER, ADJOIN_THREADS="3")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("abacus", "no backend for it"),
        ("cpu --arch z80", "not 'z80'"),
        ("cpu --cache file/cache", "cannot write to"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADJOIN_CACHE", str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit) as stop:
        main(["precompile", *arguments.split()])
    assert message in f"{stop.value.code} {capsys.readouterr().err}"
