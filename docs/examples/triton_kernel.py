"""A kernel written in Triton as an op, with a gradient, inside a compiled training step.

    pip install triton
    python docs/examples/triton_kernel.py

It needs an NVIDIA card of compute capability 8.0 or later, and not PyTorch. Triton only compiles the kernel,
to PTX, and adjoin launches it. It checks the op against adjoin's own softmax, then trains with it.
"""

import re

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F


@triton.jit
def forward(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), inside)


@triton.jit
def backward(g, y, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    upstream, row = tl.load(g + at, inside, other=0.0), tl.load(y + at, inside, other=0.0)
    tl.store(out + at, row * (upstream - tl.sum(upstream * row)), inside)


def from_triton(function, types, **constants):
    """A Triton function as an op, to be called with its arguments and `grid=`."""
    signature = dict(zip(function.arg_names, [*types, *["constexpr"] * len(constants)]))
    # PTX for sm_80 also runs on every later card.
    compiled = triton.compile(ASTSource(function, signature, constants), target=GPUTarget("cuda", 80, 32))
    ptx, facts = compiled.asm["ptx"], compiled.metadata
    kernel = aj.raw_kernel(ptx, facts.name)
    # Triton appends pointers to scratch memory, which these kernels do not use.
    scratch = [None] * (re.search(r"\.entry[^)]*", ptx)[0].count(".param") - len(types))
    return lambda *args, grid: kernel(
        *args, *scratch, grid=grid, block=32 * facts.num_warps, shared=facts.shared
    )


def softmax_for(width):
    """The softmax of float32 matrices with `width` columns."""
    block = triton.next_power_of_2(width)
    run_forward = from_triton(forward, ["*fp32", "*fp32", "i32"], BLOCK=block)
    run_backward = from_triton(backward, ["*fp32", "*fp32", "*fp32", "i32"], BLOCK=block)

    @aj.custom_gradient
    def softmax(x):
        return run_forward(x, aj.Output(x.shape, x.dtype), width, grid=len(x))

    @softmax.gradient
    def _(g, out, x):
        return run_backward(g, out, aj.Output(x.shape, x.dtype), width, grid=len(x))

    return softmax


def main():
    softmax = softmax_for(300)
    with aj.device("cuda", seed=0):
        keys, values = nn.Linear(16, 300), nn.Linear(300, 1)
        x = aj.random.normal((250, 16))
    y = x[:, :1] * x[:, 1:2]

    ours = aj.grad(lambda x: aj.log(softmax(x)[:, 0]).sum())(keys(x))
    plain = aj.grad(lambda x: aj.log(F.softmax(x, axis=1)[:, 0]).sum())(keys(x))
    print(f"largest difference {abs(ours - plain).max().item():.7f}")

    opt = optim.Adam([*keys.parameters(), *values.parameters()], lr=0.05)

    @aj.compile
    def step():
        loss = F.mse_loss(values(softmax(keys(x))), y)
        opt.step(loss.backward())
        return loss

    losses = [step() for _ in range(200)]
    print(f"loss {losses[0].item():.4f} at first, and loss {losses[-1].item():.4f} at last")


if __name__ == "__main__":
    main()
