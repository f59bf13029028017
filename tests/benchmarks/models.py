"""The workloads' models, written once for any library with PyTorch's `nn` names."""

from itertools import pairwise

import other_models
from workloads import OTHERS


def build(w, lib, nn):
    if w["kind"] in OTHERS:
        return other_models.build(w, lib, nn)
    F = nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            d = w["dim"]
            self.n1, self.qkv, self.out = nn.LayerNorm(d), nn.Linear(d, 3 * d), nn.Linear(d, d)
            self.n2, self.up, self.down = nn.LayerNorm(d), nn.Linear(d, 4 * d), nn.Linear(4 * d, d)

        def forward(self, x):
            b, t, d = x.shape
            qkv = self.qkv(self.n1(x)).reshape((b, t, 3, w["heads"], -1))
            q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
            a = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(a.swapaxes(1, 2).reshape((b, t, d)))
            return x + self.down(F.gelu(self.up(self.n2(x)), approximate="tanh"))

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.tok, self.pos = nn.Embedding(w["vocab"], w["dim"]), nn.Embedding(w["seq"], w["dim"])
            self.blocks = nn.Sequential(*[Block() for _ in range(w["layers"])])
            self.norm, self.head = nn.LayerNorm(w["dim"]), nn.Linear(w["dim"], w["vocab"], bias=False)

        def forward(self, x):
            h = self.blocks(self.tok(x) + self.pos.weight)
            return self.head(self.norm(h)).reshape((-1, w["vocab"]))

    class LSTM(nn.Module):
        def __init__(self):
            super().__init__()
            self.tok = nn.Embedding(w["vocab"], w["dim"])
            self.rnn = nn.LSTM(w["dim"], w["dim"], batch_first=True)
            self.head = nn.Linear(w["dim"], w["vocab"])

        def forward(self, x):
            return self.head(self.rnn(self.tok(x))[0]).reshape((-1, w["vocab"]))

    def conv_bn(i, o, k, s):
        return [nn.Conv2d(i, o, k, stride=s, padding=k // 2, bias=False), nn.BatchNorm2d(o)]

    class Residual(nn.Module):
        def __init__(self, i, o, s):
            super().__init__()
            self.body = nn.Sequential(*conv_bn(i, o, 3, s), nn.ReLU(), *conv_bn(o, o, 3, 1))
            self.skip = nn.Sequential(*conv_bn(i, o, 1, s)) if s > 1 else nn.Identity()

        def forward(self, x):
            return F.relu(self.body(x) + self.skip(x))

    def head(c):
        return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(c, 10)]

    if w["kind"] == "mlp":
        pairs = pairwise(w["widths"])
        return nn.Sequential(*[m for i, o in pairs for m in (nn.Linear(i, o), nn.ReLU())][:-1])
    if w["kind"] == "cnn":
        c = w["channels"]
        stages = [m for i, o in pairwise(c) for m in (*conv_bn(i, o, 3, 1), nn.ReLU(), nn.MaxPool2d(2))]
        return nn.Sequential(*stages, *head(c[-1]))
    if w["kind"] == "resnet":
        c = (64, 64, 128, 256, 512)
        stages = [m for i, o in pairwise(c) for m in (Residual(i, o, o // i), Residual(o, o, 1))]
        return nn.Sequential(*conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *stages, *head(512))
    return GPT() if w["kind"] == "gpt" else LSTM()
