"""Checking what is given to a `load_state_dict`."""

from collections.abc import Mapping
from typing import Any


def entries(owner: object, state: Mapping[str, Any], *keys: str) -> list[Any]:
    """The values under `keys`, which the state of `owner` must have."""
    kind = type(owner).__name__
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: expected {kind}'s state_dict(), not a {type(state).__name__}")
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"load_state_dict: the state has no {' or '.join(missing)}; is it {kind}'s?")
    return [state[key] for key in keys]
