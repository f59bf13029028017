"""The examples, run briefly on small made-up data."""

import gzip
import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

import adjoin as aj

pytest.importorskip("tqdm")

TEXT = "".join(f"{n} naïve cafés and {n % 7} more\n" for n in range(60))


@pytest.fixture
def example(pytestconfig, tmp_path, monkeypatch, capsys):
    """Imports an example, and gives it a function `output` that runs a command line in an empty folder."""
    device = pytestconfig.getoption("device")
    if device in ("reference", "nvrtc"):
        pytest.skip(f"users cannot choose the device {device}")
    monkeypatch.chdir(tmp_path)

    def load(name):
        spec = importlib.util.spec_from_file_location(
            name, Path(__file__).parents[1] / f"docs/examples/{name}.py"
        )
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)

        def output(arguments):
            module.main(["--device", device, *arguments.split()])
            return capsys.readouterr().out

        module.output = output
        return module

    return load


@pytest.fixture
def gpt(example):
    Path("text").write_text(TEXT, "utf-8")
    return example("char_gpt")


def numbers_after(words, output):
    return [float(number) for number in re.findall(rf"{words} ([\d.]+)", output)]


def test_the_demo_learns_and_samples_with_one_trace(gpt):
    output = gpt.output("--steps 25 --sample 80")
    before, after = numbers_after("held-out loss", output)
    assert after < before - 1
    assert len(output.split("A sample:\n\n")[1]) == 80 + len("\n")
    assert gpt.advance.traces == 1
    assert aj.load("char_gpt.safetensors")["step"] == 25


def test_the_demo_resumes_bit_for_bit(gpt):
    whole = gpt.output("--text text --steps 5 --sample 20 --checkpoint whole")
    gpt.output("--text text --steps 2 --sample 20 --checkpoint parts")
    resumed = gpt.output("--text text --steps 5 --sample 20 --checkpoint parts")
    assert "resuming parts at step 2" in resumed
    assert Path("parts").read_bytes() == Path("whole").read_bytes()
    assert resumed.split("A sample:")[1] == whole.split("A sample:")[1]


def test_the_demo_overwrites_another_run_only_when_told(gpt):
    gpt.output("--text text --steps 0 --sample 0")
    saved = Path("text.safetensors").read_bytes()
    for other in "--text text --seed 1", "--checkpoint text.safetensors":
        with pytest.raises(SystemExit, match="not from a run with this text and seed"):
            gpt.output(other)
    assert Path("text.safetensors").read_bytes() == saved
    gpt.output("--text text --seed 1 --steps 0 --sample 0 --restart")
    assert Path("text.safetensors").read_bytes() != saved


@pytest.mark.parametrize(
    ("encoding", "newline", "option"),
    [
        ("utf-8-sig", "\r\n", ""),
        ("utf-16", "\r\n", "--encoding utf-16"),
        ("cp1252", "\r", "--encoding cp1252"),
    ],
)
def test_the_demo_reads_text_as_editors_save_it(gpt, encoding, newline, option):
    gpt.output("--text text --steps 0 --sample 0")
    Path("text").write_text(TEXT, encoding, newline=newline)
    assert "resuming" in gpt.output(f"--text text --steps 0 --sample 0 {option}")  # so it is the same text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode("utf-16"), "--encoding"),
        (TEXT.encode("cp1252"), "--encoding"),
        ("plain words ".encode("utf-16-le") * 100, "NUL characters"),
        (b"x" * 649, "too short: it has 649 characters, and training needs 650"),
    ],
    ids=["utf-16", "cp1252", "utf-16 without a mark", "short"],
)
def test_the_demo_says_what_is_wrong_with_a_text(gpt, contents, message):
    Path("text").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        gpt.output("--text text")


def test_the_demo_trains_on_the_shortest_text_it_accepts(gpt):
    Path("text").write_text(TEXT[:650], "utf-8")
    assert "step     1: held-out loss" in gpt.output("--text text --steps 1 --sample 1")


def write_idx(name, array):
    header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
    Path(name).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


@pytest.fixture
def fashion(example):
    """The example, beside noisy images in which the label is the position of a bright bar."""
    rng = np.random.default_rng(0)
    for split, count in ("train", 400), ("t10k", 60):
        labels = rng.integers(0, 10, count)
        bars = np.arange(28) // 2 == labels[:, None, None] + 2
        write_idx(f"{split}-images-idx3-ubyte.gz", rng.integers(0, 50, (count, 28, 28)) + 200 * bars)
        write_idx(f"{split}-labels-idx1-ubyte.gz", labels)
    return example("fashion_mnist")


def test_the_classifier_learns(fashion):
    output = fashion.output("--data . --epochs 12")
    losses = numbers_after("loss", output)
    assert losses[-1] < losses[0] / 10
    assert numbers_after("test accuracy", output)[-1] == 100


def test_a_seed_gives_the_classifier_the_same_losses_as_on_the_cpu(fashion):
    def losses(options):
        return numbers_after(
            r"step \d: loss", fashion.output(f"--data . --epochs 99 --first-losses 5 {options}")
        )

    here = losses("--seed 3")
    assert len(here) == 5
    assert here == pytest.approx(losses("--seed 3 --device cpu"), rel=1e-4)
    assert here != pytest.approx(losses("--seed 4"), rel=1e-4)


def test_the_classifier_says_what_is_wrong_with_its_data(fashion):
    labels = Path("train-labels-idx1-ubyte.gz")
    whole = labels.read_bytes()
    for damage, message in [
        (labels.unlink, "there is no .*train-labels"),
        (lambda: labels.write_bytes(whole[:-9]), "not a whole gzip file"),
        (lambda: labels.write_bytes(gzip.compress(gzip.decompress(whole)[:-1])), "not a whole IDX file"),
        (lambda: write_idx(labels, np.zeros((400, 28, 28))), "not a whole IDX file of labels"),
        (lambda: write_idx(labels, np.zeros(399)), "400 images and 399 labels"),
        (lambda: write_idx(labels, np.full(400, 10)), "a label from 0 to 9"),
    ]:
        damage()
        with pytest.raises(SystemExit, match=message):
            fashion.output("--data .")
