"""Eager steps of the usual kinds of model, for `precompile` to rehearse. It needs adjoin-nn."""

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F


def run() -> None:
    for batch, width in (4, 32), (64, 64), (128, 256):
        perceptron = nn.Sequential(
            nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10)
        )
        _train(perceptron, aj.zeros((batch, 1, 28, 28)))
        for channels in 1, 3:
            _train(_convolutional(channels, width // 4), aj.zeros((batch, channels, 28, 28)))
        attention = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
        transformer = nn.Sequential(
            nn.Embedding(96, width), attention, nn.Flatten(0, 1), nn.Linear(width, 96)
        )
        _train(transformer, aj.zeros((batch // 4, 64), dtype=aj.int64))


def _convolutional(channels: int, width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, width, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(36 * width, 10)),
    )


def _train(model: nn.Module, x: aj.Tensor) -> None:
    parameters = list(model.parameters())
    for precision in [None, aj.bfloat16] if aj.bfloat16 in x.device.backend.dtypes else [None]:
        with aj.autocast(precision):
            with aj.no_grad():
                labels = aj.zeros(len(logits := model.eval()(x)), dtype=aj.int64)
                F.cross_entropy(logits, labels)
            loss = F.cross_entropy(model.train()(x), labels)
        gradients = loss.backward()
    optim.SGD(parameters, lr=0.1).step(gradients)
    optim.SGD(parameters, lr=0.1, momentum=0.9).step(gradients)
    optim.Adam(parameters).step(gradients)
    optim.AdamW(parameters).step(gradients)
    optim.AdamW(parameters).step(gradients, max_norm=1.0)
