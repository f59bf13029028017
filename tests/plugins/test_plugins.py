"""The contract with backends, plug-ins that are broken, and `python -m adjoin devices`."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import adjoin.backend

ROOT = Path(__file__).parents[2]
BACKENDS = [
    path.parent
    for pattern in ("packages/*/pyproject.toml", "docs/examples/*/pyproject.toml")
    for path in sorted(ROOT.glob(pattern))
    if "adjoin.backends" in path.read_text("utf-8")
]


def imports(path):
    """Each name that a file imports, in full."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("folder", BACKENDS, ids=lambda folder: folder.name)
def test_a_backend_imports_only_the_contract(folder):
    """A package's other tools, such as an exporter, are users of adjoin like any other."""
    root = folder / "src" if (folder / "src").is_dir() else folder
    uses = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): set(imports(path))
        for path in [*root.glob("adjoin_*.py"), *root.glob("adjoin_*/**/*.py")]
    }
    device = [module for module in uses if "adjoin.backend.Backend" in uses[module]]
    assert device
    for module in device:  # it grows by all that the backend imports
        found = {name if name in uses else name.rpartition(".")[0] for name in uses[module]}
        device += (found & set(uses)) - set(device)
    contract = {f"adjoin.backend.{name}" for name in adjoin.backend.__all__}
    public = {f"adjoin.{name}" for name in adjoin.__all__}
    for module, names in uses.items():
        allowed = contract if module in device else contract | public
        assert {name for name in names if name.split(".")[0] == "adjoin"} <= allowed, module


WORKING = "from adjoin.testing.reference import ReferenceBackend\nclass Backend(ReferenceBackend):\n    "
BROKEN = {
    "absent": ("import no_such_driver", "absent-plugin 2.0 did not load (ModuleNotFoundError: No module"),
    "exits": ("raise SystemExit('no licence')", "did not load (SystemExit: no licence)"),
    "floaty": (WORKING + "dtypes = frozenset(); speed = 999", "`dtypes` must be a set with bool, int32"),
    "hasty": (WORKING + "speed = 'high'", "`speed` must be a number, not 'high'"),
    "narrow": (WORKING + "max_buffers = 2", "`max_buffers` must be an int of at least 3, not 2"),
    "panics": ("class Panic(BaseException): pass\nraise Panic('in Rust')", "did not load (Panic: in Rust)"),
    "misnamed": ("Backend = 3", "names misnamed:Backend, which is no subclass of Backend"),
    "newer": (WORKING + "contract = 99; speed = 999", "version 99 of the backend contract, and this adjoin"),
    "older": (WORKING + "contract = 0", "update the backend"),
    "unfinished": ("from adjoin.backend import Backend", "abstract class"),
    "unplugged": (WORKING + "def __init__(self, index): raise RuntimeError('plug it in')", "plug it in"),
    "twice": (WORKING + "pass", "each offer it; keep only one"),
}
SLOPPY = """
import numpy as np
from adjoin.backend import dtypes, evaluator
from adjoin.testing.reference import ReferenceBackend
evaluator._FUNCTIONS["sqrt"] = lambda x: np.sqrt(x) * 1.01
class Backend(ReferenceBackend):
    def supports(self, op, dtype):
        return op != "fmod"
    dtypes = ReferenceBackend.dtypes - {dtypes.float64}
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python where the broken plug-ins are installed, one that works, and one that is sloppy."""
    folder = tmp_path_factory.mktemp("plugins")
    working = WORKING + "hardware = 'beads'; claims = frozenset({'matmul'}); speed = 1"
    sources = {name: source for name, (source, _) in BROKEN.items()} | {"abacus": working, "meta": working}
    sources["sloppy"] = SLOPPY
    for package, name in [*zip(sources, sources), ("rival", "twice")]:
        (folder / f"{package}.py").write_text(sources[name])
        (info := folder / f"{package}_plugin-2.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}-plugin\nVersion: 2.0\n")
        (info / "entry_points.txt").write_text(f"[adjoin.backends]\n{name} = {package}:Backend\n")
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "ADJOIN_DEVICE": ""}
    return lambda *args: subprocess.check_output([sys.executable, *args], env=environment, text=True)


def test_a_broken_plugin_fails_only_those_who_ask_for_it(python, tmp_path):
    (torn := tmp_path / "torn-1.0.dist-info").mkdir()
    (torn / "entry_points.txt").write_text("[adjoin.backends]\ntor")
    code = f"""
import sys, adjoin as aj
sys.path.append({str(tmp_path)!r})
print(aj.ones(3).sum().item(), [name for name in {[*BROKEN]} if name in sys.modules])
print(aj.ones(3, device="auto").sum().item(), *aj.devices())
for name in {[*BROKEN]}:
    try:
        aj.device(name)
    except aj.DeviceError as error:
        print(error)
"""
    default, survey, *errors = python("-c", code).splitlines()
    assert default == "3.0 []"
    assert {"3.0", "cpu", "abacus"} <= set(survey.split()) and not {*BROKEN, "meta"} & set(survey.split())
    for (name, (_, reason)), error in zip(BROKEN.items(), errors, strict=True):
        assert error.startswith(f"device '{name}' cannot be used") and reason in error


def test_the_devices_command(python):
    sections = [" ".join(text.split()) for text in python("-m", "adjoin", "devices").split("\n\n")[1:]]
    found = dict(section.split(": ", 1) for section in sections)
    assert found["abacus"].startswith("ready package abacus-plugin 2.0 hardware beads dtypes bool int8")
    assert found["abacus"].endswith("float64 fast paths matmul")
    assert found["cpu"].startswith("ready, the default")
    for name, (_, reason) in BROKEN.items():
        assert found[name].startswith("unusable") and reason in found[name]
    assert "webgpu" in found  # with the command that installs it, if it is missing


def test_the_conformance_command_reports_op_by_op(python):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        python(
            "-m", "adjoin", "conformance", "sloppy", "sqrt", "exp", "remainder", "nan_propagates", "--quick"
        )
    rows = [line.split(maxsplit=4) for line in failure.value.output.splitlines()]
    found = {row[3]: row for row in rows if len(row) > 3}
    assert int(found["exp"][0]) > 5 and found["exp"][1] == "." and found["exp"][4] == "(no float64)"
    assert int(found["sqrt"][1]) > 5 and "Not equal to tolerance" in failure.value.output
    assert found["remainder"][1] == "." and "fmod on float32" in found["remainder"][4]
    assert found["nan_propagates"][:3] == ["2", ".", "."]
    assert failure.value.returncode == 1 and failure.value.output.endswith("add -v: sqrt\n")
    assert python("-m", "adjoin", "conformance", "sloppy", "tanh").splitlines()[-1].count(", 0 failed, ") == 1


def test_the_tutorials_backend_is_short():
    assert len((ROOT / "docs/examples/adjoin-numpy/adjoin_numpy.py").read_text("utf-8").splitlines()) <= 300
