"""Layers and optimizers give PyTorch's results from the same weights."""

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim

torch = pytest.importorskip("torch")

LAYERS = {
    "linear": (lambda nn: nn.Linear(5, 7), (2, 3, 5)),
    "conv": (
        lambda nn: nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, dilation=(1, 2), groups=2),
        (2, 4, 9, 8),
    ),
    "conv same": (lambda nn: nn.Conv2d(2, 3, 3, padding="same", bias=False), (2, 5, 5)),
    "max pool": (lambda nn: nn.MaxPool2d(3, 2, 1), (2, 3, 7, 6)),
    "average pool": (lambda nn: nn.AvgPool2d(2), (2, 3, 7, 6)),
    "adaptive pool": (lambda nn: nn.AdaptiveAvgPool2d((3, 2)), (2, 3, 7, 6)),
    "layer norm": (lambda nn: nn.LayerNorm((3, 5)), (4, 3, 5)),
    "batch norm 1d": (lambda nn: nn.BatchNorm1d(3, momentum=0.3), (4, 3, 5)),
    "batch norm 2d": (lambda nn: nn.BatchNorm2d(3), (4, 3, 5, 2)),
    "batch norm bare": (lambda nn: nn.BatchNorm2d(3, affine=False, track_running_stats=False), (4, 3, 5, 2)),
    "activations": (
        lambda nn: nn.Sequential(nn.GELU(), nn.SiLU(), nn.Tanh(), nn.GELU("tanh"), nn.Sigmoid()),
        (9,),
    ),
    "flatten": (lambda nn: nn.Sequential(nn.Flatten(), nn.ReLU(), nn.Identity()), (2, 3, 4)),
    "lstm": (lambda nn: nn.LSTM(3, 4, batch_first=True), (2, 5, 3)),
    "gru": (lambda nn: nn.GRU(3, 4, num_layers=2, bidirectional=True), (3, 2, 3)),
    "rnn": (lambda nn: nn.RNN(3, 4, nonlinearity="relu", batch_first=True), (2, 4, 3)),
    "transposed conv": (lambda nn: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), (2, 4, 3, 5)),
    "nearest": (lambda nn: nn.Upsample((8, 7)), (2, 3, 4, 5)),
    "bilinear": (lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"), (2, 3, 4, 5)),
    "group norm": (lambda nn: nn.GroupNorm(2, 6), (2, 6, 3, 2)),
    "rms norm": (lambda nn: nn.RMSNorm(5), (2, 3, 5)),
    "deep lstm": (lambda nn: nn.LSTM(3, 4, num_layers=2, bias=False, bidirectional=True), (3, 2, 3)),
}


def close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-4, atol=2e-5, strict=True)


def leaves(result):
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("wrap", [lambda layer: layer, aj.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, wrap):
    make, shape = LAYERS[name]
    ours, theirs, rng = wrap(make(nn)), make(torch.nn), np.random.default_rng(0)
    for parameter in ours.parameters():
        nn.init.normal_(parameter, std=0.5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict({key: torch.tensor(value.numpy()) for key, value in ours.state_dict().items()})
    for training in True, False:
        data = rng.standard_normal(shape, "f4")
        x, their_x = aj.asarray(data, requires_grad=True), torch.tensor(data, requires_grad=True)
        results, their_results = leaves(ours.train(training)(x)), leaves(theirs.train(training)(their_x))
        grads = sum(aj.sin(result).sum() for result in results).backward()
        their_loss = sum(result.sin().sum() for result in their_results)
        their_grads = torch.autograd.grad(their_loss, [their_x, *theirs.parameters()])
        found = [*results, *[grads[tensor] for tensor in (x, *ours.parameters())], *ours.buffers()]
        for pair in zip(found, [*their_results, *their_grads, *theirs.buffers()], strict=True):
            close(*pair)


@pytest.mark.parametrize("wrap", [lambda step: step, aj.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("RMSprop", {"alpha": 0.9}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.0, 0.9)}),
        ("AdamW", {"weight_decay": 0.2, "eps": 1e-3}),
    ],
)
def test_optimizer(name, settings, wrap):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "f4") for shape in [(3, 5), (), (4,)]]
    ours, theirs = [nn.Parameter(aj.asarray(a)) for a in arrays], [torch.tensor(a) for a in arrays]
    opt, their_opt = (
        getattr(library, name)(
            [{"params": params[:2]}, {"params": params[2:], "lr": 0.3}], lr=0.1, **settings
        )
        for library, params in ((optim, ours), (torch.optim, theirs))
    )
    step = wrap(lambda grads: opt.step(grads, max_norm=3.0))
    for i in range(6):
        grads = {k: rng.standard_normal(a.shape, "f4") for k, a in enumerate(arrays) if k != 1 or i % 2}
        for k, p in enumerate(theirs):
            p.grad = torch.tensor(grads[k]) if k in grads else None
        their_norm = torch.nn.utils.clip_grad_norm_(theirs, 3.0)
        their_opt.step()
        close(step(aj.Gradients({ours[k]: aj.asarray(g) for k, g in grads.items()})), their_norm)
    for pair in zip(ours, theirs):
        close(*pair)
