import importlib.util

import numpy as np
import pytest

import adjoin as aj
from adjoin.core import nest

if importlib.util.find_spec("adjoin_onnx") is None:
    collect_ignore_glob = ["test_*.py"]


class Exported:
    """A model written to a file, and opened with ONNX Runtime."""

    def __init__(self, model, example, path, *args, **kwargs):
        import onnx
        import onnxruntime

        import adjoin_onnx

        adjoin_onnx.export(model, example, path, *args, **kwargs)
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.model, self.graph = model, onnx.load(path, load_external_data=False).graph
        self.session = onnxruntime.InferenceSession(path, options)
        self.ops = [node.op_type for node in self.graph.node]

    def run(self, *args, **kwargs):
        tensors = nest.flatten((args, kwargs))[1]
        return self.session.run(
            None, {x.name: t.numpy() for x, t in zip(self.graph.input, tensors, strict=True)}
        )

    def check(self, *args, **kwargs):
        with aj.no_grad():
            expected = nest.flatten(self.model(*args, **kwargs))[1]
        for got, tensor in zip(self.run(*args, **kwargs), expected, strict=True):
            np.testing.assert_allclose(got, tensor.numpy(), rtol=1e-5, atol=1e-5, strict=True)


@pytest.fixture
def exported(tmp_path):
    return lambda model, example, *args, **kwargs: Exported(
        model, example, tmp_path / "model.onnx", *args, **kwargs
    )
