"""Times the device `webgpu` beside eager PyTorch on CUDA, on one NVIDIA card and all in float32."""

import sys

import run_adjoin
import run_torch
import torch
from workloads import steady_ms, workload

import adjoin as aj

SIDE = 4096


def main(budget=1.5):
    device = aj.device("webgpu", seed=0)
    print(device.backend.hardware, "and", torch.cuda.get_device_name())
    torch.backends.cudnn.benchmark = True

    def both(ours, theirs):
        ours(), theirs(), theirs()
        return steady_ms(ours, device.synchronize, budget), steady_ms(theirs, torch.cuda.synchronize, budget)

    x, y = aj.random.normal((2, SIDE, SIDE), device=device)
    p, q = torch.randn((2, SIDE, SIDE), device="cuda")
    product = aj.compile(aj.matmul)
    for mode, function in ("compiled", product), ("eager", aj.matmul):
        ours, theirs = (2e-9 * SIDE**3 / ms for ms in both(lambda f=function: f(x, y), lambda: p @ q))
        print(f"{mode} product: {ours:.1f} TFLOP/s, {ours / theirs:.0%} of cuBLAS's {theirs:.1f}", flush=True)
    for name in "mlp", "cnn":
        w = workload("cuda", f"{name}:dtype=f32")
        steps = run_adjoin.trainer(w, device, "compile")[1], run_torch.trainer(w, "cuda", "eager")[1]
        ours, theirs = both(*steps)
        print(f"{name}: {ours:.3f} ms a compiled step, and {theirs:.3f} for eager PyTorch", flush=True)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
