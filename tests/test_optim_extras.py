"""Moving averages, loss scaling, and mistakes with schedules and clipping."""

import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.testing.reference import ReferenceBackend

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


def test_a_schedule_refuses_a_group_that_it_would_leave_out():
    opt = optim.SGD([nn.Parameter(aj.zeros(()))], lr=1.0)
    schedule = optim.lr_scheduler.StepLR(opt, 1)
    opt.add_param_group({"params": [nn.Parameter(aj.zeros(()))]})
    with pytest.raises(ValueError, match="after add_param_group"):
        schedule.step()


def test_a_negative_max_norm_does_not_reverse_the_step():
    p = nn.Parameter(aj.zeros(()))
    with pytest.raises(ValueError, match="max_norm"):
        optim.SGD([p], lr=1.0).step({p: aj.ones(())}, max_norm=-1)


@BOTH
def test_a_schedule_follows_a_model_to_another_device(wrap, device):
    model = nn.Linear(1, 1, device=aj.Device("other", ReferenceBackend()))
    nn.init.zeros_(model.bias)
    opt = optim.SGD(model.parameters(), lr=1.0)
    schedule = optim.lr_scheduler.ExponentialLR(opt, 0.5)
    model.to(device)

    @wrap
    def step():
        opt.step(model.bias.sum().backward())
        schedule.step()

    for _ in range(4):
        step()
    assert (model.bias.item(), schedule.last_epoch) == (-1.875, 4)


def test_a_schedule_resumes_at_the_very_rate_that_a_compiled_step_left():
    def made():
        opt = optim.SGD([nn.Parameter(aj.zeros(1, dtype=dtype))], lr=0.1)
        return optim.lr_scheduler.ExponentialLR(opt, 0.937)

    dtype = aj.float64 if aj.float64 in aj.device().backend.dtypes else aj.float32
    schedule, resumed = made(), made()
    step = aj.compile(schedule.step)
    for _ in range(30):
        step()
        resumed.load_state_dict(schedule.state_dict())
        assert resumed.get_last_lr() == schedule.get_last_lr()
