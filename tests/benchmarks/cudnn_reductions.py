"""Times cuDNN's pooling and sums beside generated kernels, eagerly, on float16 images with channels last."""

from ctypes import byref, c_float, c_size_t, c_void_p

from workloads import steady_ms

import adjoin as aj
from adjoin.nn import functional as F
from adjoin_cuda import wheels

SHAPES = (128, 64, 112, 112), (128, 512, 28, 28)
# Values of the enumerations in cudnn_graph.h and cudnn_ops.h.
NHWC, FLOAT, HALF, ADD, PROPAGATE_NAN, AVERAGE, REPEATABLE_MAX = 1, 0, 2, 0, 1, 1, 3


def main():
    device, library = aj.device("cuda"), wheels.load("cudnn")

    def call(name, *args):
        if status := getattr(library, f"cudnn{name}")(*args):
            raise RuntimeError(f"cudnn{name} failed with status {status}")

    def create(kind, setter=None, *args):
        call(f"Create{kind}", byref(made := c_void_p()))
        if setter:
            call(setter, made, *args)
        return made

    def tensor(x):
        kind = FLOAT if x.dtype is aj.float32 else HALF
        layout = create("TensorDescriptor", "SetTensor4dDescriptor", NHWC, kind, *x.shape)
        return layout, c_void_p(x._value.buffer.address)

    handle = create("", "SetStream", device.backend.context.stream)
    one, zero, scratch = byref(c_float(1)), byref(c_float(0)), device.backend.allocate(1 << 28)

    def pooling(mode, *window):
        how = create("PoolingDescriptor", "SetPooling2dDescriptor", mode, PROPAGATE_NAN, *window)
        return "PoolingForward", handle, how

    def summing():
        how = create("ReduceTensorDescriptor", "SetReduceTensorDescriptor", ADD, FLOAT, PROPAGATE_NAN, 0, 0)
        return "ReduceTensor", handle, how, None, c_size_t(0), c_void_p(scratch.address), c_size_t(1 << 28)

    cases = {
        "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), pooling(REPEATABLE_MAX, 3, 3, 1, 1, 2, 2)),
        "average pool": (lambda x: F.avg_pool2d(x, 2), pooling(AVERAGE, 2, 2, 0, 0, 2, 2)),
        "sum of each channel": (lambda x: x.sum((0, 2, 3), keepdims=True), summing()),
        "sum of each pixel": (lambda x: x.sum(1, keepdims=True), summing()),
    }
    print(f"{'µs':<42}{'generated':>10}{'cuDNN':>10}")
    for n, c, h, w in SHAPES:
        x = aj.random.normal((n, h, w, c), device=device).astype(aj.float16).permute(0, 3, 1, 2)
        for name, (ours, theirs) in cases.items():
            out = ours(x)
            arguments = *theirs, one, *tensor(x), zero, *tensor(out)
            steps = (lambda f=ours, x=x: f(x)), (lambda given=arguments: call(*given))
            try:
                times = "".join(f"{1e3 * steady_ms(step, device.synchronize, 0.03):10.0f}" for step in steps)
            except RuntimeError as error:
                times = f"  {error}"
            print(f"{name:<21}{x.shape!s:<21}{times}")


if __name__ == "__main__":
    main()
