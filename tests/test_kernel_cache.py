"""The kernel cache is private and bounded, and a bad one costs only time."""

import os
import subprocess
import sys

import pytest

import adjoin as aj
from adjoin import nn
from adjoin.backend import DiskCache, cache

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners and modes")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("ADJOIN_CACHE", str(tmp_path / "kernels"))
    return DiskCache("backend", "compiler 1")


def test_an_entry_serves_only_its_own_source_and_context(disk):
    disk.put("a", b"code of a")
    assert (disk.get("a"), disk.get("b"), DiskCache("backend", "compiler 2").get("a")) == (
        b"code of a",
        None,
        None,
    )
    disk._path("a").rename(disk._path("b"))
    assert disk.get("b") is None


@posix
def test_code_that_another_user_could_have_written_is_not_run(disk, monkeypatch):
    disk.put("a", b"code")
    (entry,) = disk.folder.iterdir()
    assert (disk.folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert disk.get("a") is None
    disk.put("a", b"code")
    assert disk.get("a") == b"code"
    mode, inode, device, links, _, *rest = entry.stat()
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "fstat", lambda _: os.stat_result([mode, inode, device, links, os.geteuid() + 1, *rest])
        )
        assert disk.get("a") is None


def test_it_is_bounded_and_keeps_what_is_in_use(disk, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 1 << 20)
    disk.put("favourite", b"code")
    (disk.folder / "notes.txt").write_text("not the cache's own")
    for i in range(400):
        disk.put(str(i), bytes(8000))
        assert disk.get("favourite") == b"code"
    assert sum(path.stat().st_size for path in disk.folder.iterdir()) <= cache.LIMIT
    assert (disk.get("0"), disk.get("399"), (disk.folder / "notes.txt").exists()) == (None, bytes(8000), True)


def test_processes_share_an_empty_a_damaged_and_an_unwritable_cache(disk, device_name):
    script = f"import adjoin as aj; assert (aj.arange(9, device={device_name!r}) * 2).sum().item() == 72"

    def run(count):
        processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(count)]
        return [process.wait() for process in processes]

    assert run(8) == [0] * 8
    for entry in disk.folder.parent.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-5])
    assert run(1) == [0]
    disk.folder.parent.rename(disk.folder.parent.with_name("moved"))
    disk.folder.parent.touch()  # a folder's mode would not stop root
    assert run(1) == [0]


def test_names_stay_out_of_generated_source(monkeypatch):
    sources, get = [], DiskCache.get
    monkeypatch.setattr(DiskCache, "get", lambda self, source: sources.append(source) or get(self, source))

    @aj.kernel
    def telltale_kernel(telltale_x, telltale_text):
        return telltale_x * 1.2345 + 77

    model = nn.ModuleDict({"telltale */ key\n": type("TelltaleLayer", (nn.Linear,), {})(3, 3)})

    def telltale_step(batch):
        return {"telltale": telltale_kernel(model["telltale */ key\n"](batch["telltale"]), "telltale")}

    eager, compiled = (f({"telltale": aj.ones((1, 3))}) for f in (telltale_step, aj.compile(telltale_step)))
    assert compiled["telltale"][0].tolist() == pytest.approx(eager["telltale"][0].tolist())
    if not sources:
        pytest.skip("this device keeps no code on disk")
    assert not [source for source in sources if "telltale" in source.lower()]


@posix
def test_the_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ADJOIN_CACHE", "~/kernels")
    assert DiskCache.root() == tmp_path / "kernels"
