"""Moving averages and loss scaling."""

import pytest

import adjoin as aj
from adjoin import nn, optim

BOTH = pytest.mark.parametrize("wrap", [lambda step: step, aj.compile], ids=["eager", "compiled"])


@BOTH
def test_ema_averages_parameters_and_copies_buffers(wrap):
    model = nn.BatchNorm1d(1, dtype=aj.bfloat16)
    ema = optim.EMA(model, decay=1 - 2**-10)
    update = wrap(ema.update)
    nn.init.constant_(model.weight, 2)
    nn.init.constant_(model.running_mean, 7)
    update(), update()
    assert ema.module.weight.item() == pytest.approx(2 - (1 - 2**-10) ** 2, rel=1e-6)
    assert (ema.module.running_mean.item(), model.weight.item(), ema.module.training) == (7, 2, False)


@BOTH
def test_loss_scaling_saves_small_gradients_and_skips_overflows(wrap):
    p = nn.Parameter(aj.zeros((1, 1)))
    opt, scaler = optim.SGD([p], lr=2.0**30, momentum=0.5), optim.LossScaler(2.0**10, growth_interval=2)

    @wrap
    def step(size):
        with aj.autocast(aj.float16):
            loss = (aj.ones((1, 1)) @ p).astype(aj.float32).sum() * size
        return scaler.step(opt, scaler.scale(loss).backward())

    history = []
    for size in 2.0**-30, 2.0**20, 0.0, 0.0:
        history.append((step(aj.asarray(size)).item(), p.item(), scaler.factor.item()))
        scaler.load_state_dict(scaler.state_dict())
    assert history == [(True, -1, 1024), (False, -1, 512), (True, -1.5, 512), (True, -1.75, 1024)]
