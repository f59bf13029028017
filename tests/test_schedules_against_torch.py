"""Schedules give PyTorch's rates, stepped outside or inside a compiled function."""

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim

torch = pytest.importorskip("torch")

SCHEDULES = {
    "step": lambda s, opt: s.StepLR(opt, 3, gamma=0.5),
    "milestones": lambda s, opt: s.MultiStepLR(opt, [2, 5, 5]),
    "exponential": lambda s, opt: s.ExponentialLR(opt, 0.9),
    "lambda": lambda s, opt: s.LambdaLR(opt, lambda t: min(1.0, (t + 1) / 4) * (0.5 if t > 6 else 1)),
    "negative power": lambda s, opt: s.LambdaLR(opt, lambda t: 2 ** -(t // 3) * (t + 1) ** -1),
    "large integer": lambda s, opt: s.LambdaLR(opt, lambda t: (1000**t) ** -0.01),
    "one cycle by epochs": lambda s, opt: s.OneCycleLR(opt, 0.5, epochs=3, steps_per_epoch=4),
    "cosine": lambda s, opt: s.CosineAnnealingLR(opt, 8, eta_min=0.01),
    "one cycle": lambda s, opt: s.OneCycleLR(opt, [0.5, 2.0], 11),
    "warm-up, cosine": lambda s, opt: s.SequentialLR(
        opt, [s.LinearLR(opt, 0.1, total_iters=3), s.CosineAnnealingLR(opt, 6)], [4]
    ),
}


def build(name, library, make):
    opt = library.SGD([{"params": [make()]}, {"params": [make()], "lr": 1.0}], lr=0.1)
    return opt, SCHEDULES[name](library.lr_scheduler, opt)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates(name, compiled):
    their_opt, theirs = build(name, torch.optim, lambda: torch.zeros(()))
    _, ours = build(name, optim, lambda: nn.Parameter(aj.zeros(())))
    step = aj.compile(ours.step) if compiled else ours.step
    for _ in range(9):
        np.testing.assert_allclose(ours.get_last_lr(), theirs.get_last_lr(), rtol=1e-5, atol=1e-7)
        their_opt.step(), theirs.step(), step()
    np.testing.assert_allclose(ours.get_last_lr(), theirs.get_last_lr(), rtol=1e-5, atol=1e-7)
    assert not compiled or step.traces == 2

    _, resumed = build(name, optim, lambda: nn.Parameter(aj.zeros(())))
    resumed.load_state_dict(ours.state_dict())
    assert resumed.get_last_lr() == ours.get_last_lr()
    their_opt.step(), theirs.step(), resumed.step()
    np.testing.assert_allclose(resumed.get_last_lr(), theirs.get_last_lr(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateaus(mode):
    opts = torch.optim.SGD([torch.zeros(())], lr=1.0), optim.SGD([nn.Parameter(aj.zeros(()))], lr=1.0)
    theirs, ours = (
        library.lr_scheduler.ReduceLROnPlateau(opt, mode, 0.5, 1, 0.1, cooldown=2, min_lr=0.01)
        for library, opt in zip((torch.optim, optim), opts)
    )
    for metric in np.random.default_rng(0).uniform(1, 2, 40):
        theirs.step(metric), ours.step(metric)
        ours.load_state_dict(ours.state_dict())
        assert opts[1].lr == opts[0].param_groups[0]["lr"]
    assert opts[1].lr == 0.01
