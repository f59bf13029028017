"""Times JAX, under jit with donated state: `run_jax.py DEVICE WORKLOAD jit`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from other_models import rotary_angles
from workloads import batch, report, seconds_per_step, steady_ms, workload


class Model:
    """The models of models.py. Layers take parameters in turn from `params`, and fill it if it is empty."""

    def __init__(self, w, gpu, params):
        self.w, self.gpu, self.params = w, gpu, params
        self.low = jnp.bfloat16 if w["dtype"] == "bf16" else jnp.float32
        self.taken = 0

    def param(self, *shape, mean=0.0):
        if self.taken == len(self.params):
            self.params.append(
                mean + 0.02 * np.random.default_rng(self.taken).standard_normal(shape, dtype="f4")
            )
        self.taken += 1
        return jnp.asarray(self.params[self.taken - 1])

    def linear(self, h, size, bias=True):
        h = h.astype(self.low) @ self.param(h.shape[-1], size).astype(self.low)
        return h + self.param(size).astype(self.low) if bias else h

    def norm(self, h, axes):
        h = jax.nn.standardize(h.astype(jnp.float32), axes)
        return (h * self.param(h.shape[-1], mean=1.0) + self.param(h.shape[-1])).astype(self.low)

    def conv(self, h, channels, size, stride, pad):
        kernel = self.param(size, size, h.shape[-1], channels).astype(self.low)
        padding, layout = [(pad, pad)] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            h.astype(self.low), kernel, (stride, stride), padding, dimension_numbers=layout
        )

    def conv_bn(self, h, channels, size, stride):
        return self.norm(self.conv(h, channels, size, stride, size // 2), (0, 1, 2))

    def biased(self, h):
        return h + self.param(h.shape[-1]).astype(h.dtype)

    def attend(self, q, k, v, causal):
        # cuDNN's backward pass takes only even lengths.
        how = "cudnn" if self.gpu and q.shape[1] % 2 == 0 else "xla"
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=how)

    def pool(self, h, size, pad):
        padding = [(0, 0), (pad, pad), (pad, pad), (0, 0)]
        return jax.lax.reduce_window(h, -jnp.inf, jax.lax.max, (1, size, size, 1), (1, 2, 2, 1), padding)

    def mlp(self, h):
        for size in self.w["widths"][1:-1]:
            h = jax.nn.relu(self.linear(h, size))
        return self.linear(h, 10)

    def cnn(self, h):
        for channels in self.w["channels"][1:]:
            h = self.pool(jax.nn.relu(self.conv_bn(h, channels, 3, 1)), 2, 0)
        return self.linear(h.mean((1, 2)), 10)

    def resnet(self, h):
        h = self.pool(jax.nn.relu(self.conv_bn(h, 64, 7, 2)), 3, 1)
        for channels in 64, 64, 128, 128, 256, 256, 512, 512:
            stride = channels // h.shape[-1]
            body = self.conv_bn(jax.nn.relu(self.conv_bn(h, channels, 3, stride)), channels, 3, 1)
            h = jax.nn.relu(body + (self.conv_bn(h, channels, 1, stride) if stride > 1 else h))
        return self.linear(h.mean((1, 2)), 10)

    def lstm(self, x):
        dim, vocab = self.w["dim"], self.w["vocab"]
        gates, recurrent = self.linear(self.param(vocab, dim)[x.T], 4 * dim), self.param(dim, 4 * dim)

        def cell(state, gate):
            i, f, g, o = jnp.split(gate + state[0] @ recurrent, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zero = jnp.zeros((len(x), dim))
        return self.linear(jax.lax.scan(cell, (zero, zero), gates, unroll=self.gpu)[1].swapaxes(0, 1), vocab)

    def recur(self, cell, inputs):
        zero = jnp.zeros((inputs.shape[1], self.w["dim"]))
        outputs = jax.lax.scan(lambda h, x: (cell(h, x),) * 2, zero, inputs, unroll=self.gpu)[1]
        return self.linear(outputs.swapaxes(0, 1), self.w["vocab"])

    def gru(self, x):
        dim = self.w["dim"]
        gates = self.linear(self.param(self.w["vocab"], dim)[x.T], 3 * dim)
        recurrent, bias = self.param(dim, 3 * dim), self.param(3 * dim)

        def cell(h, gate):
            x, own = jnp.split(gate, 3, -1), jnp.split(h @ recurrent + bias, 3, -1)
            new = jnp.tanh(x[2] + jax.nn.sigmoid(x[0] + own[0]) * own[2])
            return new + jax.nn.sigmoid(x[1] + own[1]) * (h - new)

        return self.recur(cell, gates)

    def cell(self, x):
        dim = self.w["dim"]
        entering, recurrent, bias = self.param(dim, 2 * dim), self.param(dim, 2 * dim), self.param(2 * dim)

        def cell(h, x):
            gate, new = jnp.split(x @ entering + bias + h @ recurrent, 2, -1)
            return h + jax.nn.sigmoid(gate) * (jnp.tanh(new) - h)

        return self.recur(cell, self.param(self.w["vocab"], dim)[x.T])

    def blocks(self, h, causal):
        dim = self.w["dim"]
        h = h + self.param(*h.shape[1:])
        for _ in range(self.w["layers"]):
            qkv = self.linear(self.norm(h, -1), 3 * dim).reshape(*h.shape[:2], 3, self.w["heads"], -1)
            h = h + self.linear(self.attend(*(qkv[:, :, i] for i in range(3)), causal).reshape(h.shape), dim)
            h = h + self.linear(jax.nn.gelu(self.linear(self.norm(h, -1), 4 * dim), approximate=causal), dim)
        return self.norm(h, -1)

    def gpt(self, x):
        h = self.blocks(self.param(self.w["vocab"], self.w["dim"])[x], causal=True)
        return self.linear(h, self.w["vocab"], bias=False)

    def vit(self, x):
        h = self.biased(self.conv(x, self.w["dim"], self.w["patch"], self.w["patch"], 0))
        return self.linear(self.blocks(h.reshape(len(x), -1, self.w["dim"]), causal=False).mean(1), 10)

    def llama(self, x):
        dim, angles = self.w["dim"], rotary_angles(self.w)[:, None]
        linear, cos, sin = functools.partial(self.linear, bias=False), np.cos(angles), np.sin(angles)

        def norm(h):
            return h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-5) * self.param(dim, mean=1.0)

        def rotate(h):
            a, b = jnp.split(h, 2, -1)
            return jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(self.low)

        h = self.param(self.w["vocab"], dim)[x]
        for _ in range(self.w["layers"]):
            n = norm(h)
            q, k, v = (linear(n, dim).reshape(*x.shape, self.w["heads"], -1) for _ in range(3))
            h = h + linear(self.attend(rotate(q), rotate(k), v, True).reshape(h.shape), dim)
            n = norm(h)
            h = h + linear(jax.nn.silu(linear(n, 3 * dim)) * linear(n, 3 * dim), dim)
        return linear(norm(h), self.w["vocab"])

    def unet(self, x):
        def stage(h, channels):
            h = self.biased(self.conv(h, channels, 3, 1, 1)).astype(jnp.float32)
            h = jax.nn.standardize(h.reshape(*h.shape[:3], 8, -1), (1, 2, 4)).reshape(h.shape)
            return jax.nn.silu(self.biased(h * self.param(channels, mean=1.0))).astype(self.low)

        first, *deeper = channels = self.w["channels"]
        skips = [stage(x, first)]
        for size in deeper:
            skips.append(stage(self.pool(skips[-1], 2, 0), size))
        h = skips.pop()
        for size in channels[-2::-1]:
            h = jax.lax.conv_transpose(
                h, self.param(2, 2, h.shape[-1], size).astype(self.low), (2, 2), "VALID"
            )
            h = stage(jnp.concat([self.biased(h), skips.pop()], axis=-1), size)
        return self.linear(h.mean((1, 2)), 10)


def loss_of(w, gpu, params, x, y):
    logits = getattr(Model(w, gpu, params), w["kind"])(x).reshape(len(y), -1).astype(jnp.float32)
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, y[:, None], -1)[:, 0]).mean()


def adamw_step(loss, state, x, y):
    params, m, v, t = state
    grads, t = jax.grad(loss)(params, x, y), t + 1
    m = [0.9 * a + 0.1 * g for a, g in zip(m, grads)]
    v = [0.999 * b + 0.001 * g * g for b, g in zip(v, grads)]
    moves = [a / (1 - 0.9**t) / (jnp.sqrt(b / (1 - 0.999**t)) + 1e-8) for a, b in zip(m, v)]
    return [p - 1e-3 * (move + 0.01 * p) for p, move in zip(params, moves)], m, v, t


def main(device, name, mode):
    w = workload(device, name)
    jax.config.update("jax_platforms", device)
    if w["dtype"] == "f32":
        jax.config.update("jax_default_matmul_precision", "highest")
    x, y = batch(w)
    x, y = jnp.asarray(x.transpose(0, 2, 3, 1) if x.ndim == 4 else x), jnp.asarray(y)

    loss, params = functools.partial(loss_of, w, device == "cuda"), []
    jax.eval_shape(lambda x, y: loss(params, x, y), x, y)
    moments = [[jnp.zeros_like(p) for p in params] for _ in range(2)]
    state = [jnp.asarray(p) for p in params], *moments, jnp.float32(0)
    update = jax.jit(functools.partial(adamw_step, loss), donate_argnums=0)

    def step():
        nonlocal state
        state = update(state, x, y)

    def synchronize():
        jax.block_until_ready(state)

    first = seconds_per_step(step, synchronize, 1)
    report(f"jax-{mode}", steady_ms(step, synchronize), first)


if __name__ == "__main__":
    main(*sys.argv[1:])
