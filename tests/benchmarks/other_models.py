"""Models of other kinds, to check that the speed carries over. `lib` is `adjoin` or `torch`."""

from itertools import pairwise

import numpy as np


def build(w, lib, nn):
    F, d = nn.functional, w.get("dim")

    class Cell(nn.Module):
        """A gated cell that is written by hand, as a researcher would try one."""

        def __init__(self):
            super().__init__()
            self.input, self.state = nn.Linear(d, 2 * d), nn.Linear(d, 2 * d, bias=False)

        def forward(self, x):
            h, outputs = lib.zeros_like(x[:, 0]), []
            for t in range(x.shape[1]):
                gates = self.input(x[:, t]) + self.state(h)
                h = h + lib.sigmoid(gates[:, :d]) * (lib.tanh(gates[:, d:]) - h)
                outputs.append(h)
            return lib.stack(outputs, axis=1), h

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.tok, self.head = nn.Embedding(w["vocab"], d), nn.Linear(d, w["vocab"])
            self.rnn = nn.GRU(d, d, batch_first=True) if w["kind"] == "gru" else Cell()

        def forward(self, x):
            return self.head(self.rnn(self.tok(x))[0]).reshape((-1, w["vocab"]))

    def heads(x):
        return x.reshape((*x.shape[:2], w["heads"], -1)).swapaxes(1, 2)

    class LlamaBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.n1, self.n2 = nn.RMSNorm(d, 1e-5), nn.RMSNorm(d, 1e-5)
            self.q, self.k, self.v, self.out = (nn.Linear(d, d, bias=False) for _ in range(4))
            self.gate, self.up = (nn.Linear(d, 3 * d, bias=False) for _ in range(2))
            self.down = nn.Linear(3 * d, d, bias=False)
            self.register_buffer("angles", lib.asarray(rotary_angles(w)))

        def rotate(self, x):
            half, cos, sin = x.shape[-1] // 2, lib.cos(self.angles), lib.sin(self.angles)
            a, b = x[..., :half], x[..., half:]
            return lib.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

        def forward(self, x):
            h = self.n1(x)
            q, k, v = self.rotate(heads(self.q(h))), self.rotate(heads(self.k(h))), heads(self.v(h))
            a = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(a.swapaxes(1, 2).reshape(x.shape))
            h = self.n2(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    class EncoderBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(d), nn.Linear(d, 3 * d), nn.Linear(d, d)
            self.mlp = nn.Sequential(nn.LayerNorm(d), nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d))

        def forward(self, x):
            qkv = self.qkv(self.norm(x))
            a = F.scaled_dot_product_attention(*(heads(qkv[..., i * d : (i + 1) * d]) for i in range(3)))
            x = x + self.out(a.swapaxes(1, 2).reshape(x.shape))
            return x + self.mlp(x)

    class ViT(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, d, w["patch"], stride=w["patch"])
            self.pos = nn.Embedding((w["side"] // w["patch"]) ** 2, d)
            self.blocks = nn.Sequential(*[EncoderBlock() for _ in range(w["layers"])], nn.LayerNorm(d))
            self.head = nn.Linear(d, 10)

        def forward(self, x):
            return self.head(self.blocks(self.patches(x).flatten(2).mT + self.pos.weight).mean(1))

    def stage(i, o):
        return nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.GroupNorm(8, o), nn.SiLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            c = w["channels"]
            self.first, self.head = stage(3, c[0]), nn.Linear(c[0], 10)
            self.down = nn.ModuleList(stage(i, o) for i, o in pairwise(c))
            self.grow = nn.ModuleList(nn.ConvTranspose2d(i, o, 2, stride=2) for i, o in pairwise(c[::-1]))
            self.up = nn.ModuleList(stage(2 * o, o) for o in c[-2::-1])

        def forward(self, x):
            skips = [self.first(x)]
            for down in self.down:
                skips.append(down(F.max_pool2d(skips[-1], 2)))
            h = skips.pop()
            for grow, up in zip(self.grow, self.up):
                h = up(lib.concat([grow(h), skips.pop()], axis=1))
            return self.head(h.mean((2, 3)))

    if w["kind"] == "llama":
        blocks, vocab = [LlamaBlock() for _ in range(w["layers"])], w["vocab"]
        head = nn.RMSNorm(d, 1e-5), nn.Linear(d, vocab, bias=False), nn.Flatten(0, 1)
        return nn.Sequential(nn.Embedding(vocab, d), *blocks, *head)
    return {"gru": Recurrent, "cell": Recurrent, "vit": ViT, "unet": UNet}[w["kind"]]()


def rotary_angles(w):
    half = w["dim"] // w["heads"] // 2
    return np.outer(np.arange(w["seq"]), 1e4 ** (-np.arange(half) / half)).astype("f4")
