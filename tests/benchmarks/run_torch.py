"""Times PyTorch: `run_torch.py DEVICE WORKLOAD compile|eager`. On a GPU, again as one CUDA graph."""

import sys

import torch
from models import build
from workloads import batch, report, seconds_per_step, steady_ms, workload


def trainer(w, device, mode):
    """A new model, and a function that trains it for one step and returns the loss."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model = build(w, torch, torch.nn).to(device)
    x, y = (torch.from_numpy(array).to(device) for array in batch(w))
    if x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True, capturable=device == "cuda")

    def loss_of(x, y):
        with torch.autocast(device, torch.bfloat16, enabled=w["dtype"] == "bf16", cache_enabled=False):
            return torch.nn.functional.cross_entropy(model(x), y)

    forward = torch.compile(loss_of) if mode == "compile" else loss_of

    def step():
        opt.zero_grad()
        loss = forward(x, y)
        loss.backward()
        opt.step()
        return loss.detach()

    return model, step


def main(device, name, mode):
    gpu, synchronize = device == "cuda", torch.get_device_module(device).synchronize
    torch.backends.cudnn.benchmark = True
    if gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    _, step = trainer(workload(device, name), device, mode)
    first = seconds_per_step(step, synchronize, 1)
    step()  # the second step may still be tuning
    ms = steady_ms(step, synchronize)
    report(f"torch-{mode}", ms, first, torch.cuda.max_memory_allocated() if gpu else None)
    if gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        report(f"torch-{mode}+graph", steady_ms(graph.replay, synchronize))


if __name__ == "__main__":
    main(*sys.argv[1:])
