"""`aj.save` and `aj.load`."""

import errno
import io
import json
import math
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import adjoin as aj
from adjoin import nn, optim
from adjoin.core import dtypes
from adjoin.files.structure import _ROW, Checksum


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a run é.safetensors"


def plain(value):
    """A nest in a form that `==` compares exactly: by type, order and bits."""
    if isinstance(value, aj.Tensor | np.ndarray):
        return "tensor", value.dtype.name, value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return "dict", [(plain(key), plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), repr(value)


def round_trip(path, nest):
    aj.save(path, nest)
    return aj.load(path)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_and_layout_round_trips(path, device, dtype):
    if dtype not in device.backend.dtypes:
        pytest.skip(f"{device} has no {dtype}")
    data = (np.arange(24).reshape(2, 3, 4) % 7).astype(dtype.numpy)

    def views(x):
        return {
            "whole": x,
            "turned": x[1].T,
            "gaps": x[:, ::2, 1:],
            "0-d": x[1, 2, 3, ...],
            "empty": x[:, :0],
        }

    loaded = round_trip(path, views(aj.asarray(data)))
    assert plain(loaded) == plain(views(data))
    assert all(tensor.device is device for tensor in loaded.values())
    assert plain(dict(sorted(safetensors.numpy.load_file(path).items()))) == plain(
        dict(sorted(loaded.items()))
    )


def test_python_values_keep_their_types(path):
    nest = {
        "numbers": [0, 1.0, -0.0, 0.1, 2**70, True, math.inf, -math.inf, math.nan, None],
        "text": ["", "inf", "naïve 🙂", "\udc80"],
        "empty": [(), [], {}],
        "looks like the format": [{"tensor": "x"}, {"float": "nan"}, {"tuple": [1]}, {"dict": []}],
        7: (aj.ones(2), [aj.zeros(())]),
    }
    assert plain(round_trip(path, nest)) == plain(nest)


def test_a_nest_need_not_be_a_dict(path):
    for nest in aj.arange(3), [aj.ones(1)], 5, None, {}, ():
        assert plain(round_trip(path, nest)) == plain(nest)


def test_tensors_with_the_same_name_stay_apart(path):
    a, b, c, d, e, f = (aj.asarray([i]) for i in range(6))
    for nest in {"x.y": a, "x": {"y": b}, "x.y~": c, 1: d, "1": e}, {"__metadata__": f}, {1: a}:
        assert plain(round_trip(path, nest)) == plain(nest)


def test_numpy_values_and_mappings_load_as_their_plain_kinds(path):
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    loaded = round_trip(path, OrderedDict(array=array, best=np.float32(0.5), step=np.int64(3)))
    assert plain(loaded) == plain({"array": array.astype("i4"), "best": 0.5, "step": 3})


def test_a_flat_dict_is_plain_aligned_safetensors_and_keeps_its_order(path):
    flat = {"z": aj.ones(3, dtype=aj.int8), "m": aj.ones(3), "a": aj.arange(3)}
    assert plain(round_trip(path, flat)) == plain(flat)
    size = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + size])
    assert header.pop("__metadata__")["format"] == "pt"
    assert list(header) == list(flat)
    assert all((size + header[name]["data_offsets"][0]) % flat[name].dtype.itemsize == 0 for name in flat)


def test_other_readers_find_nested_tensors_by_their_paths(path):
    aj.save(path, {"model": {"0.weight": aj.ones(2)}, "opt": [{3: aj.zeros(1)}], "step": 1})
    assert sorted(safetensors.numpy.load_file(path)) == ["model.0.weight", "opt.0.3"]


def test_numpy_integers_serve_as_keys(path):
    assert plain(round_trip(path, dict.fromkeys(np.arange(2)))) == plain({0: None, 1: None})


def test_a_save_during_a_load_is_no_damage(path, monkeypatch):
    def overtaken(*args, **options):
        reader = safetensors.safe_open(*args, **options)
        aj.save(path, {"step": 2, "x": aj.ones(2)})
        return reader

    aj.save(path, {"step": 1, "x": aj.ones(1)})
    monkeypatch.setattr("adjoin.files.reading.safe_open", overtaken)
    assert plain(aj.load(path)) == plain({"step": 2, "x": aj.ones(2)})


def test_a_compiled_function_follows_a_file_that_it_loads_and_cannot_save(path):
    f = aj.compile(lambda: aj.load(path) * 2)
    for value in 1, 2:
        aj.save(path, aj.asarray(value))
        assert [f().item(), f().item(), f.traces] == [2 * value, 2 * value, value]
    with pytest.raises(aj.TraceError, match=r"test_files\.py:\d+: .*cannot save"):
        aj.compile(lambda: aj.save(path, {"epoch": 1}))()


def test_load_takes_a_device(path):
    aj.save(path, [aj.ones((2, 3))])
    (tensor,) = aj.load(path, device="meta")
    assert (tensor.shape, tensor.device) == ((2, 3), aj.device("meta"))


def test_saving_holds_one_tensor_on_the_host_at_a_time(path):
    size = 1 << 20
    tensors = [aj.asarray(np.full(size, i, np.uint8)) for i in range(16)]
    tracemalloc.start()
    try:
        aj.save(path, tensors)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * size < path.stat().st_size


class Run:
    """A small training run with every kind of state. tests/data/version-1.safetensors holds one."""

    def __init__(self, device, seed):
        device.seed(seed)
        self.device = device
        self.model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.25), nn.Linear(3, 1))
        self.opt = optim.AdamW(self.model.parameters(), lr=0.125)
        self.step = aj.compile(self._step)

    def _step(self, x):
        loss = nn.functional.mse_loss(self.model(x), x.sum(1, keepdims=True))
        self.opt.step(loss.backward())
        return loss

    def train(self, steps):
        return [self.step(aj.random.uniform((8, 2))).item() for _ in range(steps)]

    def train_without_chance(self):
        self.model.eval()
        return [self.step(aj.eye(2)).item() for _ in range(3)]

    def state(self):
        return {
            "model": self.model.state_dict(),
            "opt": self.opt.state_dict(),
            "rng": self.device.rng_state(),
        }

    def resume(self, saved):
        self.model.load_state_dict(saved["model"])
        self.opt.load_state_dict(saved["opt"])
        self.device.set_rng_state(saved["rng"])


def test_a_resumed_run_matches_bit_for_bit(path, device):
    first = Run(device, seed=0)
    first.train(3)
    aj.save(path, first.state())
    expected = first.train(3), plain(first.state())

    second = Run(device, seed=1)
    second.train(1)  # loading must reach a step that is compiled already
    second.resume(aj.load(path))
    assert (second.train(3), plain(second.state())) == expected


def test_a_checkpoint_of_version_1_still_opens(device):
    """Never write this file again: it stands for the ones that users have."""
    saved = aj.load(Path(__file__).parent / "data" / "version-1.safetensors")
    assert plain(saved["values"]) == plain([(1, 2.5), {3: None, "é": True}, math.inf, -math.inf, math.nan])
    assert plain(saved["dtypes"]) == plain(
        {name: np.array([[0, 2], [1, 3]]).astype(name) for name in saved["dtypes"]}
    )
    assert len(saved["dtypes"]) == 13
    run = Run(device, seed=1)
    run.resume(saved)
    assert device.rng_state().tolist() == saved["rng"].tolist()
    assert run.train_without_chance() == pytest.approx(saved["next losses"], rel=1e-4)


def test_safetensors_of_other_writers_load(path):
    arrays = {"a": np.arange(3.0, dtype=aj.bfloat16.numpy), "b": np.array(True)}
    safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    assert plain(aj.load(path)) == plain(arrays)


def test_shards_load_through_their_index(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    arrays = {"a": np.arange(2), "b": np.arange(3), "c": np.arange(4)}
    safetensors.numpy.save_file({"a": arrays["a"], "c": arrays["c"]}, tmp_path / "1.safetensors")
    safetensors.numpy.save_file({"b": arrays["b"]}, tmp_path / "2.safetensors")
    homes = {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}
    index.write_text(json.dumps({"weight_map": homes}))
    assert plain(aj.load(index)) == plain(arrays)

    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "b").write_bytes((tmp_path / "2.safetensors").read_bytes())
    for encoding in "utf-8-sig", "utf-16":
        index.write_text("\n " + json.dumps({"weight_map": homes | {"b": "parts/b"}}), encoding)
        assert plain(aj.load(index)) == plain(arrays)

    for contents, message in [
        ({"weight_map": homes | {"d": "2.safetensors"}}, "shard '2.safetensors' has no tensor 'd'"),
        ({"weight_map": {"a": index.name}}, "shard .* is not safetensors"),
        ({"hidden_size": 8}, 'no "weight_map"'),
        ([homes], 'no "weight_map"'),
        ({"weight_map": {"a": "../1.safetensors"}}, "must lie in the index's folder"),
    ]:
        index.write_text(json.dumps(contents))
        with pytest.raises(ValueError, match=message):
            aj.load(index)


def test_numpy_files_load(tmp_path):
    data = np.arange(6, dtype="f4").reshape(2, 3)
    arrays = {
        "big": data.astype(">f4"),
        "fortran": np.asfortranarray(data),
        "0-d": data[1, 1, ...],
        "no": data[:0],
    }
    expected = {name: array.astype("f4") for name, array in arrays.items()}
    arrays["half"] = expected["half"] = data.astype(aj.bfloat16.numpy)
    for name, array in arrays.items():
        np.save(tmp_path / "x.npy", array)
        assert plain(aj.load(tmp_path / "x.npy")) == plain(expected[name])
    for write in np.savez, np.savez_compressed:
        write(tmp_path / "x.npz", **arrays)
        assert plain(aj.load(str(tmp_path / "x.npz"))) == plain(expected)


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def one_byte(metadata=None, **changes):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]} | changes
    return framed({"__metadata__": metadata or {}, "x": entry}, b"\1")


def with_nest(text):
    return one_byte({"adjoin.version": "1", "adjoin.nest": text})


def written(write, *arrays):
    file = io.BytesIO()
    write(file, *arrays)
    return file.getvalue()


def zipped(name, contents):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, contents)
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


HUGE_NPY = written(
    np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": (2**45,)}
)
BAD_FILES = {
    "empty": (b"", "it is empty"),
    "web page": (b"<!DOCTYPE html>", "not safetensors, .npy or .npz; it starts b'<!DOCTYPE"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "pickle": (pickle.dumps(Trap()), "it is a pickle"),
    "torch.save": (zipped("archive/data.pkl", pickle.dumps(Trap())), "it is a pickle"),
    "other zip": (zipped("notes.txt", b""), "zip file with 'notes.txt'"),
    "cut in the header": (one_byte()[:20], "cut short or damaged"),
    "cut in the data": (one_byte()[:-1], "cut short or damaged"),
    "false shape": (one_byte(shape=[2**40]), "cut short or damaged"),
    "false offsets": (one_byte(shape=[2**40], data_offsets=[0, 2**40]), "cut short or damaged"),
    "endless header": (framed(b'{"a":' * 100_000), "cut short or damaged"),
    "float8": (one_byte(dtype="F8_E4M3"), "'x' is of dtype F8_E4M3"),
    "later version": (one_byte({"adjoin.version": "2"}), "format version 2.*upgrade adjoin"),
    "no nest": (one_byte({"adjoin.version": "1"}), "'adjoin.nest' is damaged"),
    "endless nest": (with_nest("[" * 100_000), "'adjoin.nest' is damaged"),
    "missing tensor": (with_nest('{"tensor": "y"}'), 'nothing that matches {"tensor": "y"}'),
    "extra tensor": (with_nest("[]"), "no place for the tensor 'x'"),
    "npy of objects": (written(np.save, np.array([Trap()])), "Python objects"),
    "npz of objects": (written(np.savez, np.array([Trap()])), "Object arrays"),
    "npy of complex numbers": (written(np.save, np.ones(1, "c8")), "no dtype for complex64"),
    "cut npy": (written(np.save, np.ones(9))[:-1], "greater than file size"),
    "cut npz": (written(np.savez, np.ones(9))[:-30], "zip file that is cut short"),
    "false npz shape": (zipped("x.npy", HUGE_NPY), "'x.npy' claims the shape"),
    "false npy shape": (HUGE_NPY, "greater than file size"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(path, case):
    contents, cause = BAD_FILES[case]
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=f"load: cannot read .*{path.name}: .*{cause}"):
        aj.load(path)


@pytest.mark.parametrize(
    "write",
    [
        aj.save,
        lambda path, nest: aj.save(path, nest["model"]),
        lambda path, nest: np.savez_compressed(path, **nest["model"]),
    ],
)
def test_no_damage_goes_unseen(tmp_path, write):
    path = tmp_path / "run.npz"
    write(path, {"model": {"weight": np.arange(6, dtype="f4").reshape(2, 3)}, "step": 12})
    whole, expected = path.read_bytes(), plain(aj.load(path))
    for place in range(len(whole)):
        flips = [whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :] for bit in (1, 128)]
        for damaged in whole[:place], *flips:
            path.write_bytes(damaged)
            try:
                assert plain(aj.load(path)) == expected
            except ValueError as error:
                assert str(error).startswith("load: cannot read")


def test_any_byte_but_zero_is_true(path):
    path.write_bytes(one_byte(dtype="BOOL")[:-1] + b"\2")
    assert aj.load(path)["x"].astype(aj.int32).tolist() == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_one_tensor_on_the_host_at_a_time(path, monkeypatch):
    size, seen, meta = 1 << 22, [], aj.device("meta")

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    aj.save(path, [np.ones(size, np.uint8)] * 16)
    monkeypatch.setattr(meta.backend, "upload", lambda _, data: seen.append(int(data.max()) * resident()))
    before = resident()
    aj.load(path, meta)
    assert len(seen) == 16 and max(seen) - before < 3 * size


def test_bad_paths_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        aj.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*absent"):
        aj.save(tmp_path / "absent" / "file", {})
    with pytest.raises(FileExistsError, match="it is a folder"):
        aj.save(tmp_path, {})
    with pytest.raises(TypeError, match="the path comes first"):
        aj.save({"x": aj.ones(1)}, tmp_path / "file")


@pytest.fixture
def old_file(path):
    """Requires the test to leave the file at `path` as it was, and alone in its folder."""
    aj.save(path, {"old": aj.arange(3)})
    before = path.read_bytes()
    yield
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved_is_named(path, old_file):
    loop = []
    loop.append(loop)
    for nest, kind, message in [
        ({"run": [{1, 2}]}, TypeError, r"nest\['run'\]\[0\] is of type set"),
        ({"model": nn.Linear(1, 1)}, TypeError, r"nest\['model'\] is of type Linear; save its state_dict"),
        ({"run": {(1, 2): 3}}, TypeError, r"nest\['run'\] has a key of type tuple"),
        ({"z": np.ones(1, "c8")}, TypeError, "z: adjoin has no dtype for complex64"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, TypeError, r"nest\['x'\] has a mask"),
        ({"at": np.datetime64(0, "ns")}, TypeError, "is of type datetime64"),
        (loop, ValueError, "contains itself"),
        ("x" * 100_000_000, ValueError, "keep long lists of numbers as tensors"),
        ([aj.ones(1), aj.ones(1, device="meta")], aj.DeviceError, "no data"),
    ]:
        with pytest.raises(kind, match=message):
            aj.save(path, nest)


def test_a_full_disk_leaves_the_old_file(path, old_file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        aj.save(path, {"new": aj.ones(5)})


def killed_save(path):
    script = "import os, sys, adjoin; os.fsync = lambda _: os._exit(9); adjoin.save(sys.argv[1], 'new')"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9


def test_a_killed_save_leaves_the_old_file(path):
    aj.save(path, {"old": aj.arange(3)})
    killed_save(path)
    assert aj.load(path)["old"].tolist() == [0, 1, 2]


needs_locks = pytest.mark.skipif(os.name != "posix", reason="needs flock")


@needs_locks
def test_killed_saves_do_not_pile_up(tmp_path):
    others = {tmp_path / name for name in (".notes.partial", "a.partial")}
    for other in others:
        other.write_text("the user's")
    for step in range(3):
        killed_save(tmp_path / f"step-{step}")
        assert len(set(tmp_path.iterdir()) - others) == 1
    aj.save(tmp_path / "last", 1)
    assert set(tmp_path.iterdir()) == others | {tmp_path / "last"}


@pytest.mark.parametrize("doubt", ["empty", "another machine", "no locks"])
def test_a_draft_that_may_be_in_use_goes_only_when_old(doubt, path, monkeypatch):
    def no_locks(file, writing):
        raise OSError(errno.ENOLCK, "No locks available")

    killed_save(path)
    (draft,) = path.parent.iterdir()
    if doubt == "empty":
        draft.write_bytes(b"")
    elif doubt == "another machine":
        monkeypatch.setattr("platform.node", lambda: "another machine")
    else:
        monkeypatch.setattr("adjoin.files.writing._lock", no_locks)
    aj.save(path, 1)
    assert draft.exists()
    os.utime(draft, (0, 0))
    aj.save(path, 2)
    assert list(path.parent.iterdir()) == [path]


@needs_locks
def test_a_save_that_is_under_way_is_left_alone_however_slow(path, monkeypatch):
    def overtaken(draft, target):
        monkeypatch.undo()
        os.utime(draft, (0, 0))
        aj.save(path, "quick")
        assert aj.load(path) == "quick"
        draft.replace(target)

    monkeypatch.setattr(type(path), "replace", overtaken)
    aj.save(path, "slow")
    assert (aj.load(path), list(path.parent.iterdir())) == ("slow", [path])


def test_a_large_folder_is_not_listed_at_every_save(path, monkeypatch):
    listings = []
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(folder) or ["other"] * 3000)
    for step in range(8):
        aj.save(path, step)
    assert len(listings) == 2


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and modes")
def test_saving_again_keeps_links_and_permissions(path):
    aj.save(path, 1)
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    aj.save(link, 2)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, aj.load(path)) == (True, 0o640, 2)


@pytest.mark.parametrize("size", [0, 5, 2 * _ROW - 1, 2 * _ROW, 2 * _ROW + 1, 3 * _ROW - 1, 11 * _ROW + 77])
def test_the_checksum_is_zlibs_at_any_length(size):
    data, checksum = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8), Checksum({})
    checksum.add("w", data)
    assert str(checksum) == f"{zlib.crc32(f'w U8 {size}'.encode() + data.tobytes()):08x}"
