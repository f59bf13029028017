"""What all optimizers share: groups, state, clipping, and the update as one program."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import adjoin as aj
from adjoin import Device, Gradients, Tensor
from adjoin.core.interrupts import uninterrupted
from adjoin.core.op import Composite
from adjoin.jit.memo import Memo
from adjoin.ops.bounds import fault
from adjoin.optim.group import Group, Part, Share
from adjoin.optim.states import entries

Params = Iterable[Tensor] | Iterable[dict[str, Any]]

_editions = Memo[object]()
_FOREIGN = "amsgrad", "maximize"
"""PyTorch's options that change the update."""


class Optimizer:
    """The base of optimizers. A subclass names its `moments`, and writes `update` with one `aj.kernel`.

    `params` are parameters, or dicts that hold some under "params" with settings of their own.
    """

    scheduled: tuple[str, ...] = ()
    """The settings that reach `update` only by way of `numbers`. A change in any other costs a new trace."""
    _needs_step = True
    """Whether the update depends on the number of steps, beyond whether there has been one."""

    def __init__(self, params: Params, **defaults: Any) -> None:
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}: pass a list of parameters, not one tensor")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        given: list[Any] = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)
        if not self.param_groups:
            raise ValueError(f"{type(self).__name__}: there are no parameters to optimize")

    @staticmethod
    def moments(settings: Mapping[str, Any]) -> Sequence[str]:
        """The names of the tensors to keep for each parameter. They have its shape, and start as zeros."""
        return ()

    @staticmethod
    def numbers(settings: Mapping[str, Any]) -> Mapping[str, float]:
        """Values that `coefficients` and `update` find among their settings, as 0-d tensors."""
        return {}

    @staticmethod
    def coefficients(lr: Tensor, step: Tensor, settings: Mapping[str, Any]) -> Sequence[Tensor]:
        """What `update` needs, computed from vectors of each parameter's rate and step (from 1)."""
        return (lr,)

    @staticmethod
    def update(
        p: Tensor,
        g: Tensor,
        moments: Sequence[Tensor],
        coefficients: Sequence[Tensor],
        settings: Mapping[str, Any],
    ) -> Sequence[Tensor]:
        """The new parameter, then its new moments. It is traced, so tensors must be among its arguments."""
        raise NotImplementedError

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raises if a group's settings make no sense."""

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Adds the parameters under "params", with the group's settings over the optimizer's."""
        name, settings = type(self).__name__, self.defaults | dict(group)
        given = settings.pop("params")
        params = [given] if isinstance(given, Tensor) else list(given)
        if not all(isinstance(p, Tensor) and p.dtype.is_float for p in params):
            raise TypeError(f"{name}: parameters must be floating-point tensors, as model.parameters() gives")
        if any(isinstance(p._origin, tuple) for p in params):
            raise ValueError(
                f"{name}: a tensor computed from others gets no gradient; wrap it in nn.Parameter"
            )
        params = list(dict.fromkeys(params))  # a tied parameter is stepped once
        if not {p for other in self.param_groups for p in other.params}.isdisjoint(params):
            raise ValueError(f"{name}: a parameter is in more than one group")
        self.check(settings)
        if params:
            self.param_groups.append(Group(self, params, settings))
            for index in (i for i, p in enumerate(params) if p.requires_grad):
                self.param_groups[-1].state_of(index)

    @property
    def lr(self) -> float | Tensor:
        """The learning rate of the first group. Setting it sets that of every group."""
        return self.param_groups[0].get_rate()

    @lr.setter
    def lr(self, lr: float | Tensor) -> None:
        for group in self.param_groups:
            group.set_rate(lr)

    @uninterrupted
    def step(
        self,
        grads: Mapping[Tensor, Tensor] | None = None,
        *,
        max_norm: float | None = None,
        only_if: Tensor | None = None,
    ) -> Tensor | None:
        """Updates each parameter that has a gradient in `grads`.

        With `max_norm`, the gradients of this optimizer's parameters are first scaled down together to at
        most that norm, and their norm before that is returned. Where the 0-d boolean `only_if` is false,
        nothing changes.
        """
        if not isinstance(grads, Mapping):
            raise TypeError("step needs the gradients: write `opt.step(loss.backward())`")
        if isinstance(max_norm, int | float) and not max_norm >= 0:
            raise ValueError(f"step: max_norm must be at least 0, not {max_norm}")
        own = {p: grads[p] for group in self.param_groups for p in group.params if p in grads}
        if not own:
            raise ValueError(
                "step: none of this optimizer's parameters has a gradient; is it for another model?"
            )
        for p, g in own.items():
            if g.shape != p.shape or g.device is not p.device:
                raise ValueError(
                    f"step: gradient {g.shape} on {g.device} is not for parameter {p.shape} on {p.device}"
                )
        with aj.no_grad():
            norm = None if max_norm is None else Gradients(own).norm()
            scale = [] if norm is None else [aj.minimum(max_norm / (norm + 1e-6), 1.0)]
            shares: dict[Device, list[Share]] = {}
            for group in self.param_groups:
                if share := group.share_of(own):
                    shares.setdefault(group.params[0].device, []).append(share)
            for device, found in shares.items():
                self._update(device, found, scale, only_if)
        return norm

    def _update(
        self, device: Device, shares: Sequence[Share], scale: Sequence[Tensor], only_if: Tensor | None
    ) -> None:
        """One op for all groups, so that running out of memory leaves all of them as they were."""
        parts, targets, operands = zip(*shares)
        failure = fault(device) if only_if is None else aj.where(only_if, fault(device), 1)
        others = *chain(*operands), failure, *scale
        written, kind = [*chain(*targets)], type(self)
        is_ours = kind.__module__.startswith("adjoin.")
        edition = None if is_ours else _edition(kind, parts, [*written, *others])
        _optimizer_step.update(written, *others, kind=kind, parts=parts, edition=edition)

    def zero_grad(self) -> None:
        raise AttributeError("adjoin has no `zero_grad`: write `opt.step(loss.backward())`, and nothing else")

    def state_dict(self) -> dict[str, Any]:
        """The state in PyTorch's layout: "state" by parameter number, and "param_groups"."""
        state: dict[int, dict[str, Tensor]] = {}
        groups, first = [], 0
        for group in self.param_groups:
            for i, held in enumerate(group.moments):
                state[first + i] = {"step": group.steps[i].copy()} | {
                    k: tensor.copy() for k, tensor in held.items()
                }
            groups.append({**group, "params": list(range(first, first + len(group.params)))})
            first += len(group.params)
        return {"state": state, "param_groups": groups}

    @uninterrupted
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continues from a `state_dict`, settings included. If it does not fit, nothing is changed."""
        state, groups = entries(self, saved, "state", "param_groups")
        sizes = [len(group["params"]) for group in groups]
        if sizes != (own := [len(group.params) for group in self.param_groups]):
            raise ValueError(
                f"load_state_dict: the saved groups have {sizes} parameters, but these have {own}"
            )
        numbers = {number for group in groups for number in group["params"]}
        if unexpected := [key for key in state if key not in numbers]:
            raise ValueError(f"load_state_dict: there is state for {unexpected[0]!r}, which no group lists")
        loaded = [self._loaded(group, entry, state) for group, entry in zip(self.param_groups, groups)]
        for group, new in zip(self.param_groups, loaded):
            group.become(new)

    def _loaded(
        self, group: Group, entry: Mapping[str, Any], state: Mapping[int, Mapping[str, Any]]
    ) -> Group:
        if missing := [key for key in self.defaults if key not in entry]:
            raise ValueError(
                f"load_state_dict: the state has no {', '.join(missing)}; is it another optimizer's?"
            )
        for key in (key for key in _FOREIGN if entry.get(key) and key not in self.defaults):
            raise ValueError(f"load_state_dict: the state has {key}=True, which {type(self).__name__} lacks")
        settings = {key: value for key, value in entry.items() if key != "params"}
        self.check(settings)
        new, steps = Group(self, group.params, settings), []
        needed = [name for name in new.recipe.moments if name in self.moments(self.defaults)]
        for p, held, number in zip(group.params, new.moments, entry["params"]):
            found = {name: value for name, value in state.get(number, {}).items() if value is not None}
            if found and "step" not in found and self._needs_step:
                raise ValueError(f"load_state_dict: the state of parameter {number} has no step")
            steps.append(int(found.pop("step", bool(found))))
            # A parameter may have no state before its first step.
            if steps[-1] and (lacking := [name for name in needed if name not in found]):
                raise ValueError(f"load_state_dict: the state of parameter {number} has no {lacking[0]}")
            for name, value in found.items():
                if (shape := tuple(getattr(value, "shape", ()))) != p.shape:
                    raise ValueError(
                        f"load_state_dict: {name} {number} is {shape} but its parameter {p.shape}"
                    )
                held[name] = aj.asarray(value, dtype=p.dtype.wide, device=p.device)
        new.steps = aj.asarray(steps, device=new.steps.device)
        return new


def _edition(kind: type[Optimizer], parts: tuple[Part, ...], tensors: Sequence[Tensor]) -> object:
    """An object that stays the same until something changes that a user's `update` reads from outside."""
    specs = tuple([tensor._value.spec.plain() for tensor in tensors])

    def rehearse() -> object:
        _optimizer_step.infer(specs, {"kind": kind, "parts": parts, "edition": None}, specs[0].device)
        return object()

    key: Any = kind, parts, specs
    return _editions.get(key, kind, rehearse)


@Composite
def _optimizer_step(
    *tensors: Tensor, kind: type[Optimizer], parts: tuple[Part, ...], edition: object
) -> list[Tensor]:
    """The tensors are each group's targets, then each group's operands, the fault and any scale."""
    rest = iter(tensors)
    targets = [list(islice(rest, part.targets)) for part in parts]
    operands = [list(islice(rest, len(part.indices) + 2)) for part in parts]
    failure, *scale = rest
    sound = failure == 0  # a step that met a bad index must change nothing
    return [new for group in zip(parts, targets, operands) for new in _stepped(kind, *group, sound, scale)]


def _stepped(
    kind: type[Optimizer],
    part: Part,
    targets: Sequence[Tensor],
    operands: Sequence[Tensor],
    sound: Tensor,
    scale: Sequence[Tensor],
) -> list[Tensor]:
    """A group's new step counts, then each new parameter with its state."""
    steps, rest, count = targets[0], iter(targets[1:]), len(part.recipe.moments)
    *grads, rate, numbers = operands

    @functools.cache
    def settings(dtype: aj.DType) -> dict[str, Any]:
        return dict(part.recipe.fixed) | dict(zip(part.recipe.numbers, numbers.astype(dtype)))

    positions, counted = aj.arange(len(steps), device=steps.device), sound
    for skipped in sorted(set(range(len(steps))) - set(part.indices)):
        counted = counted & (positions != skipped)
    rates = aj.broadcast_to(rate, steps.shape)
    coefficients = kind.coefficients(rates, (steps + 1).astype(rate.dtype), settings(rate.dtype))
    results = [steps + counted]
    for index, g in zip(part.indices, grads):
        value = p = next(rest)
        dtype = p.dtype.wide
        state = list(islice(rest, count + (dtype is not p.dtype)))
        if len(state) > count:  # the master copy counts only while it still rounds to the parameter
            value = aj.where(state[-1].astype(p.dtype) == p, state[-1], p)
        g = (g.astype(dtype) * scale[0] if scale else g).astype(dtype)
        own = [c[index].astype(dtype) for c in coefficients]
        new = list(kind.update(value, g, state[:count], own, settings(dtype)))
        results += [aj.where(sound, n.astype(old.dtype), old) for n, old in zip([*new, new[0]], [p, *state])]
    return results


def nonzero(settings: Mapping[str, Any], *keys: str) -> dict[str, float]:
    """For `numbers`: those of these settings that are not 0, so that an update can leave out the others."""
    return {key: settings[key] for key in keys if settings[key]}
