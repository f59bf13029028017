"""Writing a model with its weights, whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from adjoin import Tensor
from adjoin_onnx.writer import code

LIMIT = 2**31 - 2**20
"""A protobuf message holds 2 GB."""
_SMALL = 1024
_PAGE = 2**16


def write(model: onnx.ModelProto, weights: Mapping[str, Tensor], path: Path, external: bool) -> None:
    """Adds `weights` to `model`, checks it and saves it. Past the limit, they go in a file beside it."""
    size = model.ByteSize() + sum(x.size * x.dtype.itemsize + len(name) + 99 for name, x in weights.items())
    target = path.resolve()  # a link keeps pointing at the file
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        data = draft.with_name(f"{draft.name}.data")
        with data.open("wb") as file:
            for name, x in weights.items():
                entry = model.graph.initializer.add(name=name, data_type=code(x.dtype), dims=x.shape)
                raw = np.ascontiguousarray(x.numpy()).reshape(-1).view(np.uint8)
                if raw.size < _SMALL or not (external or size > LIMIT):
                    entry.raw_data = raw.tobytes()
                    continue
                file.write(bytes(-file.tell() % _PAGE if raw.size >= _PAGE else -file.tell() % 64))
                entry.data_location = onnx.TensorProto.EXTERNAL
                for key, value in ("location", data.name), ("offset", file.tell()), ("length", raw.size):
                    entry.external_data.add(key=key, value=str(value))
                file.write(raw.data)
        draft.write_bytes(model.SerializeToString())
        onnx.checker.check_model(draft)
        for new in [data, draft] if data.stat().st_size else [draft]:
            with new.open("ab") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, new)
        if data.stat().st_size:
            data.replace(target.with_name(data.name))
        draft.replace(target)
