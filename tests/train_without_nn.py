"""Fits a line with only core and one backend installed. `nox -s package` runs it in such an environment."""

import importlib.util
import sys
from pathlib import Path

import adjoin as aj

assert Path(aj.__file__).resolve().is_relative_to(Path(sys.prefix).resolve()), (
    f"{aj.__file__} is not installed"
)
assert importlib.util.find_spec("adjoin.nn") is None, "adjoin-nn is installed"

device = aj.device(seed=0)
x = aj.random.normal((64, 2))
y = x @ aj.asarray([2.0, -3.0])


@aj.compile
def descend(weights):
    return weights - 0.25 * aj.grad(lambda w: aj.mean((x @ w - y) ** 2))(weights)


weights = aj.zeros(2)
for _ in range(100):
    weights = descend(weights)
aj.save("line.safetensors", weights)
found = aj.load("line.safetensors")
assert aj.max(abs(found - aj.asarray([2.0, -3.0]))) < 1e-4, found
print(f"core alone fitted a line on {device}")
