"""A kernel in CUDA C as an op, with a gradient, inside a compiled training step.

    python docs/examples/cuda_kernel.py

It needs an NVIDIA card. It checks the op against the same formula in adjoin's own ops, then trains with it.
"""

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F

SOURCE = """
__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__global__ void forward(const float* a, const float* b, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a[i] * sigmoid(a[i]) * b[i];
}

__global__ void backward(const float* g, const float* a, const float* b, float* to_a, float* to_b, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float s = sigmoid(a[i]);
    to_a[i] = g[i] * b[i] * s * (1 + a[i] * (1 - s));
    to_b[i] = g[i] * a[i] * s;
}
"""
BLOCK = 256

forward, backward = aj.raw_kernel(SOURCE, "forward"), aj.raw_kernel(SOURCE, "backward")


@aj.custom_gradient
def swiglu(a, b):
    """`silu(a) * b`, for float32 tensors of one shape."""
    return forward(a, b, aj.Output(a.shape, a.dtype), a.size, grid=-(-a.size // BLOCK), block=BLOCK)


@swiglu.gradient
def _(g, out, a, b):
    like = aj.Output(a.shape, a.dtype)
    return backward(g, a, b, like, like, a.size, grid=-(-a.size // BLOCK), block=BLOCK)


def main():
    with aj.device("cuda", seed=0):
        gate, up, down = nn.Linear(16, 100), nn.Linear(16, 100), nn.Linear(100, 1)
        x = aj.random.normal((250, 16))
    y = x[:, :1] * x[:, 1:2]

    ours = aj.grad(lambda a, b: aj.square(swiglu(a, b)).sum(), (0, 1))(gate(x), up(x))
    plain = aj.grad(lambda a, b: aj.square(F.silu(a) * b).sum(), (0, 1))(gate(x), up(x))
    print(f"largest difference {max(abs(p - q).max().item() for p, q in zip(ours, plain)):.7f}")

    opt = optim.Adam([*gate.parameters(), *up.parameters(), *down.parameters()], lr=0.01)

    @aj.compile
    def step():
        loss = F.mse_loss(down(swiglu(gate(x), up(x))), y)
        opt.step(loss.backward())
        return loss

    losses = [step() for _ in range(200)]
    print(f"loss {losses[0].item():.4f} at first, and loss {losses[-1].item():.4f} at last")


if __name__ == "__main__":
    main()
