"""The project's tasks. Plain `nox` runs every check that this machine can, and `nox -l` lists them.

Arguments after `--` go to the task's command, as in `nox -s demo -- --text book.txt`.
"""

import os
import platform
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).resolve().parent
DEMO = ROOT / "docs/examples/char_gpt.py"
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
GPU = shutil.which("nvidia-smi") is not None  # it comes with the driver
CUDA_WHEELS = sys.platform in ("linux", "win32")
PYTEST = "pytest", "--numprocesses=auto", "--maxprocesses=4"
ADAPTER = "import adjoin; adjoin.device('webgpu')"


def groups(*names):
    return nox.project.dependency_groups(PROJECT, *names)


def install(session, *others, cuda=None):
    """Installs adjoin from this checkout, with the distribution `cuda` if one is named, and `others`.

    It is one call of pip, which would otherwise look for adjoin in a registry.
    """
    ours = ["adjoin", "adjoin-cpu", "adjoin-nn", *([cuda] if cuda else [])]
    session.install(*(f"--editable=./packages/{name}" for name in ours), *others)


@nox.session(name="tests-cpu", tags=["tests"])
def tests_cpu(session):
    """Run the tests on the CPU."""
    install(session, *groups("test"))
    session.run(*PYTEST, "--device=cpu", "--ignore=tests/cuda", *session.posargs)


@nox.session(name="tests-avx2")
def tests_avx2(session):
    """Run the conformance suite with code for AVX2, as most laptops have it."""
    if platform.machine() not in ("x86_64", "AMD64"):
        session.skip("this is not an x86 processor")
    install(session, *groups("test"))
    chosen = session.posargs or [
        "tests/test_conformance.py",
        "-m=not large",
        "-k=not (meta or empty or second)",
    ]
    session.run(*PYTEST, "--device=cpu", *chosen, env={"ADJOIN_CPU_TARGET": "avx2"})


@nox.session(name="tests-torch")
def tests_torch(session):
    """Run the tests that compare with PyTorch, which is a large download."""
    install(session, *groups("test", "torch"))
    files = [path for path in sorted(ROOT.glob("tests/test_*.py")) if '"torch"' in path.read_text("utf-8")]
    session.run(*PYTEST, "--device=cpu", *files, *session.posargs)


@nox.session(name="tests-cuda", tags=["tests"])
def tests_cuda(session):
    """Run the tests on the GPU; without one, compile all their CUDA kernels."""
    if not CUDA_WHEELS:
        session.skip("NVIDIA has no packages for this system")
    if GPU:  # without PyTorch, whose cuDNN for CUDA 13 would overwrite the one for CUDA 12
        install(session, *groups("test"), cuda="adjoin-cuda[cu12]")
    else:
        session.log("there is no NVIDIA driver: CUDA kernels will be compiled, but not run")
        install(session, *groups("test", "nvrtc"), cuda="adjoin-cuda")
    others = "--ignore=tests/cpu", "--ignore=tests/plugins"
    session.run(*PYTEST, f"--device={'cuda' if GPU else 'nvrtc'}", *others, *session.posargs)


@nox.session(name="tests-webgpu")
def tests_webgpu(session):
    """Run adjoin-webgpu's own tests, and each op's first sample. Takes other tests to run in their place."""
    install(session, "--editable=./packages/adjoin-webgpu", *groups("test"))
    lack = session.run("python", "-c", ADAPTER, silent=True, success_codes=[0, 1]).partition("DeviceError:")[
        2
    ]
    if lack:
        (session.error if os.environ.get("CI") else session.skip)(lack.strip())
    # Mesa's software driver spends most of the time on compiling, and less when it does not optimise.
    sample = "tests/webgpu", "tests/test_conformance.py", "-k=test_webgpu or (test_values and -0-float32)"
    session.run(*PYTEST, "--device=webgpu", *(session.posargs or sample), env={"GALLIVM_PERF": "nopt"})


@nox.session(name="tests-tutorial")
def tests_tutorial(session):
    """Run the conformance suite and train a CNN on the backend of docs/backends.md, installed alone."""
    tutorial = ROOT / "docs/examples/adjoin-numpy"
    session.install("./packages/adjoin", "./packages/adjoin-nn", str(tutorial), "pytest>=8")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "adjoin", "conformance", "numpy", *(session.posargs or ["--quick"]))
        session.run("python", tutorial / "train_cnn.py", "numpy")


@nox.session(name="tests-onnx")
def tests_onnx(session):
    """Run adjoin-onnx's own tests, and each op's first sample on its device. Takes other tests for that."""
    install(session, "--no-compile", "--editable=./packages/adjoin-onnx", *groups("test"))
    if not session.posargs:
        session.run(*PYTEST, "tests/onnx", "tests/test_docs.py::test_the_code_runs[onnx.md]")
    sample = "tests/test_conformance.py", "-k=(test_values or test_compiled) and -0-float32"
    session.run(*PYTEST, "--device=onnx", *(session.posargs or sample))


@nox.session(name="tests-distributed")
def tests_distributed(session):
    """Run the tests of adjoin-distributed: over MPI, and where there are GPUs, over NCCL too."""
    ours = f"--editable=./packages/adjoin-distributed[mpich{',cu12' * GPU}]"
    install(session, "--no-compile", ours, *groups("test"), cuda="adjoin-cuda[cu12]" if GPU else None)
    for device in ["cpu", "cuda"] if GPU else ["cpu"]:  # one job at a time, since its ranks spin
        session.run("pytest", "tests/distributed", f"--device={device}", *session.posargs)


@nox.session
def lint(session):
    """Check the style and format of everything."""
    session.install(*groups("lint"))
    session.run("ruff", "check", *session.posargs)
    session.run("ruff", "format", "--check")


@nox.session
def types(session):
    """Check the types of the packages' source."""
    install(session, *groups("types"))
    session.run("mypy", *session.posargs)


@nox.session(default=False)
def demo(session):
    """Train a small GPT on the best device present."""
    install(session, *groups("examples"), cuda="adjoin-cuda[cu12]" if GPU else None)
    session.chdir(session.invoked_from)
    session.run("python", DEMO, *session.posargs)


@nox.session(default=False)
def bench(session):
    """Time adjoin beside PyTorch and JAX. Takes compare.py's arguments: DEVICE [WORKLOAD...] [--rounds N]."""
    if GPU:  # all on CUDA 13, as PyTorch is, since they share one cuDNN
        install(session, *groups("torch"), "jax[cuda13]", cuda="adjoin-cuda[cu13]")
    else:
        install(session, *groups("torch"), "jax")
    device = [] if {"cpu", "cuda"} & set(session.posargs) else ["cuda" if GPU else "cpu"]
    session.run("python", "tests/benchmarks/compare.py", *device, *session.posargs)


@nox.session(name="array-api", default=False)
def array_api(session):
    """Run data-apis/array-api-tests. Takes the path of its checkout, then pytest's arguments."""
    suite = Path(session.invoked_from, *session.posargs[:1])
    if not (suite / "array-api" / "src").is_dir():
        session.error("name a checkout of array-api-tests with its submodule, as docs/testing.md shows")
    install(session, "-r", str(suite / "requirements.txt"))
    session.chdir(suite)
    session.run(
        "pytest",
        "array_api_tests",
        "--disable-deadline",
        "--derandomize",
        f"--xfails-file={ROOT / 'tests/array-api-failures.txt'}",
        *("--disable-extension", "fft", "linalg"),
        # These ask for the extensions' names and for complex numbers even so.
        "-k=not (test_has_names and (fft or linalg)) and not (test_unary and real)",
        *session.posargs[1:],
        env={"ARRAY_API_TESTS_MODULE": "adjoin", "ARRAY_API_TESTS_SKIP_DTYPES": "complex64,complex128"},
    )


@nox.session
def package(session):
    """Build the wheels into dist/, and train from them in a clean environment outside the checkout."""
    session.install(*groups("package"))
    wheels = {
        source.parent.name: build_wheel(session, source) for source in sorted(ROOT.glob("packages/*/src"))
    }
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "venv", "clean")
        clean = Path(folder, "clean", "Scripts" if sys.platform == "win32" else "bin", "python")

        def python(*arguments):
            return session.run(clean, "-I", *arguments, external=True, silent=True)

        python("-m", "pip", "install", wheels["adjoin"], wheels["adjoin-cpu"])
        session.log(python(shutil.copy(ROOT / "tests/train_without_nn.py", folder)).strip())

        # adjoin-cuda without its libraries must leave `auto` to the CPU.
        chosen = [wheel for name, wheel in wheels.items() if CUDA_WHEELS or name != "adjoin-cuda"]
        python("-m", "pip", "install", *chosen, *groups("examples"))
        output = python(shutil.copy(DEMO, folder), "--steps=50", "--sample=20")
        before, after = map(float, re.findall(r"held-out loss (\S+)", output))
        if not after < before - 1:
            session.error(f"the demo did not learn:\n{output}")
        session.log(f"the demo's held-out loss fell from {before} to {after}")


def build_wheel(session, source):
    """Builds the wheel of the folder `source` by way of an sdist, and checks that it lacks nothing."""
    name = source.parent.name
    pattern = f"dist/{name.replace('-', '_')}-*"
    for old in ROOT.glob(pattern):
        old.unlink()
    session.run("python", "-m", "build", "--outdir=dist", source.parent, silent=True)
    (wheel,) = ROOT.glob(f"{pattern}.whl")

    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    needed = {path for path in files if path.suffix != ".pyc" and path.parent.suffix != ".egg-info"}
    packages = {path.parent for path in needed if path.name == "__init__.py"}
    needed |= {folder / "py.typed" for folder in packages if folder.parent not in packages}
    with zipfile.ZipFile(wheel) as archive:
        missing = needed - set(map(Path, archive.namelist()))
    if missing:
        session.error(f"{wheel.name} lacks {', '.join(sorted(map(str, missing)))}")
    return wheel
