"""Exports the pretrained GPT-2 or ResNet-18 to ONNX, and compares ONNX Runtime's results with adjoin's.

    pip install huggingface_hub
    python docs/examples/export_onnx.py gpt2 gpt2.onnx
    python docs/examples/export_onnx.py resnet resnet.onnx

--model is a name on the Hugging Face hub, or a folder, as in gpt2.py and resnet.py.
"""

import argparse
import time
from pathlib import Path

import gpt2
import numpy as np
import onnxruntime
import resnet

import adjoin as aj
import adjoin_onnx


def language_model(name):
    """The model, its free axes, an example input, and one of another shape."""
    model = gpt2.load(gpt2.find(name or "openai-community/gpt2"))
    texts = [aj.random.randint(0, len(model.wte.weight), shape) for shape in ((1, 8), (3, 13))]
    return model, {"tokens": {0: "batch", 1: "length"}}, *texts


def image_model(name):
    model, config = resnet.load(resnet.find(name or "timm/resnet18.a1_in1k"))
    images = [aj.random.normal((batch, *config["pretrained_cfg"]["input_size"])) for batch in (1, 3)]
    return model, {"x": {0: "batch"}}, *images


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["gpt2", "resnet"])
    parser.add_argument("path", type=Path, help="the file to write")
    parser.add_argument("--model", help="default: the original")
    args = parser.parse_args(argv)
    aj.device(seed=0)
    model, axes, example, other = (language_model if args.kind == "gpt2" else image_model)(args.model)

    start = time.perf_counter()
    adjoin_onnx.export(model, example, args.path, dynamic_axes=axes)
    print(f"wrote {args.path.stat().st_size / 1e6:.1f} MB in {time.perf_counter() - start:.1f} s")

    (theirs,) = onnxruntime.InferenceSession(args.path).run(None, dict.fromkeys(axes, other.numpy()))
    with aj.no_grad():
        ours = model(other).numpy()
        exact = model.to(aj.float64)(other.astype(aj.float64) if other.dtype.is_float else other).numpy()
    print(f"on an input of {other.shape}, logits reach {np.abs(ours).max():.1f}; the largest differences:")
    print(f"adjoin to float64: {np.abs(ours - exact).max():.1e}")
    print(f"ONNX Runtime to float64: {np.abs(theirs - exact).max():.1e}")
    print(f"ONNX Runtime to adjoin: {np.abs(theirs - ours).max():.1e}")


if __name__ == "__main__":
    main()
