"""`aj.compile` follows the Python data that a function reads, and refuses what a replay could not repeat."""

import argparse
import array
import collections
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import gc
import inspect
import io
import itertools
import logging
import operator
import os
import pickle
import pprint
import queue
import random
import string
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.core.modes import modes

GAIN = 2


def follows(function, change):
    """`function` of 1 gives 2, and after `change` 5, at the cost of one more trace."""
    f, x = aj.compile(function), aj.ones(())
    assert [f(x).item(), f(x).item(), f.traces] == [2, 2, 1]
    change()
    assert [f(x).item(), f(x).item(), f.traces] == [5, 5, 2]


def test_a_global(monkeypatch):
    follows(lambda x: x * GAIN, lambda: monkeypatch.setattr(sys.modules[__name__], "GAIN", 5))


def test_a_closure():
    gain = 2

    def change():
        nonlocal gain
        gain = 5

    follows(lambda x: x * gain, change)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: int


class Plain:
    def __init__(self, gain):
        self.gain = gain

    @property
    def doubled(self):
        return 2 * self.gain


@pytest.mark.parametrize("kind", [Plain, Slotted, types.SimpleNamespace, argparse.Namespace])
def test_an_attribute(kind):
    holder = kind(gain=2)
    follows(lambda x: x * holder.gain, lambda: setattr(holder, "gain", 5))


def test_a_property():
    holder = Plain(1)
    follows(lambda x: x * holder.doubled, lambda: setattr(holder, "gain", 2.5))


def test_an_attribute_by_computed_name():
    holder = types.SimpleNamespace(gain0=2)
    follows(lambda x: x * getattr(holder, f"gain{x.ndim}"), lambda: setattr(holder, "gain0", 5))


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_class_attribute(where):
    class Layer(nn.Module):
        gain = 2

        def forward(self, x):
            return x * self.gain

    layer = Layer()
    follows(layer, lambda: setattr(Layer if where == "class" else layer, "gain", 5))


def test_a_replaced_method():
    class Layer:
        def __call__(self, x):
            return x * 2

    layer = Layer()
    follows(lambda x: layer(x), lambda: setattr(Layer, "__call__", lambda self, x: x * 5))


def test_code_that_a_notebook_reloads():
    def scale(x):
        return x * 2

    follows(lambda x: scale(x), lambda: setattr(scale, "__code__", (lambda x: x * 5).__code__))


def test_an_attribute_of_a_module():
    settings = types.ModuleType("settings")
    settings.gain = 2
    follows(lambda x: x * settings.gain, lambda: setattr(settings, "gain", 5))


@pytest.mark.parametrize(
    "make",
    [list, np.array, collections.deque, bytearray, collections.UserList, lambda v: dict(enumerate(v))],
)
def test_an_item(make):
    holder = {"inner": (make([2]),)}
    follows(lambda x: x * int(holder["inner"][0][0]), lambda: holder["inner"][0].__setitem__(0, 5))


@pytest.mark.parametrize(
    "reader",
    [
        lambda table: functools.partial(table.get, "gain"),
        lambda table: functools.partial(table.__getitem__, "gain"),
        lambda table: functools.partial(sum, table.values()),
        lambda table: functools.partial(sum, collections.ChainMap({}, table).values()),
    ],
)
def test_a_dict_behind_another_object(reader):
    table = {"gain": 2}
    read = reader(table)
    follows(lambda x: x * read(), lambda: table.update(gain=5))


def test_other_state_of_the_standard_library(monkeypatch):
    variable, event, numbers = contextvars.ContextVar("gain"), threading.Event(), array.array("i", [2])
    follows(lambda x: x * variable.get(2), lambda: variable.set(5))
    follows(lambda x: x * (5 if event.is_set() else 2), event.set)
    follows(lambda x: x * numbers[0], lambda: numbers.__setitem__(0, 5))
    follows(lambda x: x * int(os.getenv("TEST_GAIN", "2")), lambda: monkeypatch.setenv("TEST_GAIN", "5"))


def test_each_thread_has_its_own_locals():
    local, x, results = threading.local(), aj.ones(()), []
    f = aj.compile(lambda: x * local.gain)

    def work(gain):
        local.gain = gain
        results.append(f().item())

    work(2)
    thread = threading.Thread(target=work, args=(5,))
    thread.start()
    thread.join()
    assert [*results, f().item()] == [2, 5, 2]


def test_an_attribute_of_a_tensor():
    p = nn.Parameter(aj.ones(()))
    p.gain = 2
    follows(lambda x: p * p.gain, lambda: setattr(p, "gain", 5))


def test_settings_by_computed_name(monkeypatch):
    class Settings:
        gain0 = 2

    follows(lambda x: x * getattr(Settings, f"gain{x.ndim}"), lambda: setattr(Settings, "gain0", 5))
    follows(lambda x: x * globals()["GAIN"], lambda: monkeypatch.setattr(sys.modules[__name__], "GAIN", 5))


def matched(holder):
    match holder:
        case Plain(gain=gain):
            return gain


def reassigned(first, second):
    first = second
    return first.gain


def reassigned_inside(first, second):
    def swap():
        nonlocal first
        first = second

    swap()
    return first.gain


@pytest.mark.parametrize(
    "read",
    [
        lambda _, holder: matched(holder),
        reassigned,
        reassigned_inside,
        lambda other, holder: (holder if holder else other).gain,
        lambda other, holder: sum(Plain.doubled.fget(each) for each in [other, holder]) // 2,
        lambda _, holder: getattr(holder, "gain", None),
        lambda _, holder: getattr(holder, "gain" if holder else "other"),
        lambda _, holder: (lambda proxy: proxy.gain)(weakref.proxy(holder)),
    ],
)
def test_an_attribute_is_watched_however_its_object_is_come_by(read):
    other, holder = Slotted(0), Plain(2)
    follows(lambda x: x * read(other, holder), lambda: setattr(holder, "gain", 5))


def test_an_attribute_that_becomes_callable():
    holder = Plain(0)

    def f(x):
        try:
            return x * holder.gain()
        except TypeError:
            return x * 2

    follows(f, lambda: setattr(holder, "gain", lambda: 5))


@pytest.mark.parametrize("name", ["step", "steps", "rate", "log", "sum", "backward", "epoch"])
def test_a_counter_named_like_something_else_costs_no_trace(name):
    class Trainer:
        def __init__(self):
            self.model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
            self.opt = optim.Adam(self.model.parameters())

        @aj.compile
        def train(self, x):
            loss = aj.log(self.model[:1](x) ** 2).sum() * getattr(self, "scale", 1)
            self.opt.step(loss.backward(), max_norm=1.0)

    trainer = Trainer()
    for i in range(3):
        setattr(trainer, name, i)
        trainer.train(aj.ones((1, 2)))
    assert trainer.train.traces == 1


def test_computed_names_do_not_lead_into_compiled_functions():
    holder = Plain(2)
    holder.f = aj.compile(lambda x: x * vars(holder)["gain"])
    assert [holder.f(aj.ones(())).item() for _ in range(3)] + [holder.f.traces] == [2, 2, 2, 1]


@pytest.mark.parametrize("size", [None, 8])
def test_a_functools_cache(size):
    @functools.lru_cache(size)
    def table(n):
        return aj.random.uniform(n)

    f = aj.compile(lambda x: x * table(x.shape[0]))
    with pytest.raises(TypeError):
        aj.compile(lambda: table(3) + "text")()
    for _ in range(2):
        for n in 3, 3, 4, 4, 3, 4:
            assert f(aj.ones(n)).tolist() == table(n).tolist()
        table.cache_clear()
    assert f.traces == 8


def test_a_guard_adds_nothing_to_a_defaultdict():
    table = collections.defaultdict(int, a=2)

    def change():
        table.clear()
        table["b"] = 5

    follows(lambda x: x * sum(table.values()), change)
    assert table == {"b": 5}


def test_a_longer_list_and_a_larger_set():
    terms, members = [2], {1, 2}
    follows(lambda x: x * sum(terms), lambda: terms.append(3))
    follows(lambda x: x * len(members), lambda: members.update([3, 4, 5]))


def test_a_partial_and_a_default():
    holder = Plain(2)

    def scale(x, by=holder):
        return x * by.gain

    follows(functools.partial(scale), lambda: setattr(holder, "gain", 5))


def test_a_kernel_that_was_first_used_eagerly():
    holder = Plain(2)
    scale = aj.kernel(lambda x: x * holder.gain)
    assert scale(aj.ones(())).item() == 2
    follows(lambda x: scale(x), lambda: setattr(holder, "gain", 5))


def test_an_object_argument():
    f = aj.compile(lambda x, holder: x * holder.gain)
    holder = Plain(2)
    assert f(aj.ones(()), holder).item() == 2
    holder.gain = 5
    assert [f(aj.ones(()), h).item() for h in (holder, Plain(7), holder)] == [5, 7, 5]


def test_numbers_that_compare_equal_are_told_apart():
    f = aj.compile(lambda x, n: x * n)
    assert [f(aj.asarray(1), n).dtype for n in (1, 1.0)] == [aj.int64, aj.float32]
    assert [np.signbit(f(aj.ones(()), n).item()) for n in (0.0, -0.0)] == [False, True]


def test_modes():
    weight = nn.Parameter(aj.ones((2, 2)))
    f = aj.compile(lambda: weight @ weight)
    assert (f().dtype, f().requires_grad) == (aj.float32, True)
    with aj.no_grad():
        assert not f().requires_grad
    with aj.autocast(aj.bfloat16):
        assert f().dtype is aj.bfloat16


def test_a_like_tensor_costs_no_trace_and_another_shape_does():
    holder = Plain(aj.asarray([2.0]))
    f = aj.compile(lambda: holder.gain * len(holder.gain))
    first = holder.gain
    assert f().tolist() == [2]
    holder.gain = aj.asarray([5.0])
    assert (f().tolist(), first.tolist(), f.traces) == ([5], [2], 1)
    holder.gain = aj.ones(3)
    assert (f().tolist(), f.traces) == ([3, 3, 3], 2)


def test_replaced_tensors_may_be_shared_or_cease_to_be():
    holder = Plain(None)

    @aj.compile
    def f():
        holder.gain[0][...] += 1
        return holder.gain[1] * 1

    a, b, c, d = (aj.asarray(10 * i) for i in range(4))
    pairs = (a, b), (c, d), (a, a), (a, b), (c, c), (d, c), (c, d)
    results = []
    for holder.gain in pairs:
        results.append(f().item())
    assert results == [10, 30, 2, 10, 22, 22, 31]
    assert f.traces == 2


def test_data_that_is_not_read_costs_no_trace():
    holder = Plain(2)
    holder.history = []
    f = aj.compile(lambda x: x * holder.gain)
    for epoch in range(3):
        holder.history.append(f(aj.ones(())))
        holder.epoch = epoch
    assert f.traces == 1


def test_flags_set_inside_are_set_by_replays_too():
    model = nn.Dropout(0.5)

    @aj.compile
    def evaluate(x):
        return model.eval()(x)

    for _ in range(3):
        model.train()
        assert evaluate(aj.ones(8)).tolist() == [1] * 8
        assert not model.training
    assert evaluate.traces == 1


def test_a_flag_that_the_caller_puts_back_is_no_endless_change():
    model = nn.Dropout(0.5)
    evaluate = aj.compile(lambda x: model.eval()(x))
    for model.p in 0.5, 0.25, 0.1:
        model.train()
        assert evaluate(aj.ones(4)).tolist() == [1] * 4


def test_outside_objects_are_stored_and_returned_as_themselves():
    Phase = enum.Enum("Phase", "TRAIN TEST")
    holder = Plain(None)

    @aj.compile
    def f():
        holder.phase, holder.chosen = Phase.TEST, holder.gain
        return holder.gain, np.zeros(1)

    for _ in range(3):
        holder.phase, holder.chosen, holder.gain = Phase.TRAIN, None, [1]
        items, fresh = f()
        assert items is holder.gain is holder.chosen
        assert (holder.phase, fresh.tolist()) == (Phase.TEST, [0])
        fresh += 1
    assert f.traces == 1


def test_an_attribute_that_is_set_by_its_name():
    class Layer(nn.Module):
        def forward(self, x):
            self.register_buffer(f"last{x.ndim}", x * 2)

    layer = aj.compile(Layer())
    for i in range(4):
        layer(aj.asarray(i))
        assert layer.last0.item() == 2 * i


def test_state_made_on_the_first_call():
    cache = {}

    @aj.compile
    def f(x):
        if "table" not in cache:
            cache["table"] = Plain(aj.arange(3) * 2)
        return x + cache["table"].gain

    assert [f(aj.asarray(i)).tolist() for i in range(3)] == [[0, 2, 4], [1, 3, 5], [2, 4, 6]]
    assert f.traces == 2


def test_print_runs_only_while_tracing(capsys):
    f = aj.compile(lambda x: print("traced", x))
    f(aj.ones(2)), f(aj.ones(2))
    assert capsys.readouterr().out.count("traced Tensor(shape=(2,)") == 1


def test_the_state_behind_print_and_logging_is_not_watched():
    lines = []

    class Stream(io.TextIOBase):
        def write(self, text):
            lines.append(text)

    logger, stream = logging.Logger("test"), Stream()
    logger.addHandler(logging.StreamHandler(stream))

    @aj.compile
    def f(x):
        print("printed", end="")
        logger.warning("logged")
        return x * GAIN

    with contextlib.redirect_stdout(stream):
        results = [f(aj.ones(())).item() for _ in range(3)]
    assert (results, "".join(lines), f.traces) == ([2, 2, 2], "printedlogged\n", 1)


def test_past_max_traces_it_runs_eagerly_with_one_warning():
    holder = Plain(0)
    f = aj.compile(lambda x: x * holder.gain, max_traces=3)
    results = []
    with pytest.warns(UserWarning, match=r"holder\.gain") as caught:
        for holder.gain in range(6):
            results.append(f(aj.ones(())).item())
    assert (results, len(caught), f.traces) == ([0, 1, 2, 3, 4, 5], 1, 3)


@pytest.mark.parametrize(
    "read", [lambda x: x.sum().item(), lambda x: 1 if x.sum() > 0 else 0, lambda x: x[x > 0], np.asarray]
)
def test_reading_data_raises(read):
    with pytest.raises(aj.TraceError, match=r"cannot read.*aj\.where") as caught:
        aj.compile(lambda x: read(x))(aj.ones(2))
    assert "test_compile_guards.py:" in str(caught.value)


def outside_sources():
    rng, own = np.random.default_rng(0), random.Random(0)
    items, cycle, pairs = iter([1, 2, 3]), itertools.cycle([1, 2]), enumerate([1, 2, 3])
    generator = (i for i in range(3))
    rand, module = np.random.rand, np.random

    def loop():
        for _, item in pairs:
            return item

    return [
        lambda: random.random(),
        lambda: own.gauss(),
        lambda: np.random.rand(),
        lambda: rand(),
        lambda: module.rand(),
        lambda: rng.random(),
        lambda: np.random.default_rng().random(),
        lambda: next(items),
        lambda: next(cycle),
        lambda: next(generator),
        loop,
    ]


@pytest.mark.parametrize("source", outside_sources())
def test_outside_generators_and_iterators_raise(source):
    with pytest.raises(aj.TraceError, match=r"test_compile_guards\.py:\d+ (draws|advances)"):
        aj.compile(lambda x: x * source())(aj.ones(()))


def test_another_thread_may_draw_during_a_trace():
    loader = threading.Thread(target=np.random.rand)

    def f(x):
        loader.start()
        loader.join()
        return x * 2

    assert aj.compile(f)(aj.ones(())).item() == 2


def test_iterators_made_inside_are_fine():
    model = nn.Linear(2, 2)
    f = aj.compile(lambda: sum(p.sum() * 0 + 1 for p in model.parameters()) + next(iter([5])))
    assert [f().item(), f().item(), f.traces] == [7, 7, 1]


def test_changing_outside_data_on_every_call_raises_and_changes_nothing():
    calls, losses, total = 0, [], aj.zeros(())

    def count(x):
        nonlocal calls
        calls += 1
        total[...] += x

    for function, name in (count, "calls"), (lambda x: losses.append(x * 2), "losses"):
        f = aj.compile(function)
        f(aj.ones(()))
        with pytest.raises(aj.TraceError, match=rf"test_compile_guards\.py:\d+ changes {name} on every call"):
            f(aj.ones(()))
    assert (calls, total.item(), [loss.item() for loss in losses]) == (1, 1, [2])


def test_taking_from_a_queue_raises():
    items = queue.Queue()
    items.put(1), items.put(2)
    f = aj.compile(lambda x: x * items.get())
    assert f(aj.ones(())).item() == 1
    with pytest.raises(aj.TraceError, match="on every call"):
        f(aj.ones(()))


def test_a_failed_trace_leaves_nothing_behind():
    holder = Plain(aj.zeros(2))

    @aj.compile
    def f(x):
        holder.gain += 1
        holder.gain = holder.gain * 2
        return x + holder.gain

    with pytest.raises(ValueError, match="do not broadcast"):
        f(aj.ones(3))
    assert (holder.gain.tolist(), f.traces) == ([0, 0], 0)
    assert f(aj.ones(2)).tolist() == [3, 3]


def test_what_cannot_be_rebuilt_raises():
    with pytest.raises(aj.TraceError, match="inside a Plain"):
        aj.compile(lambda x: Plain(x + 1))(aj.ones(()))
    with pytest.raises(aj.TraceError, match="generator; return a list"):
        aj.compile(lambda x: (x * i for i in range(2)))(aj.ones(()))
    with pytest.raises(aj.TraceError, match="entries of a list"):
        aj.compile(lambda items: items.append(1))([])


def test_backward_cannot_leave_a_compiled_function():
    p = nn.Parameter(aj.ones(()))
    with pytest.raises(aj.TraceError, match="computed outside"):
        aj.compile(lambda x: (x * 2).backward())(p * 3)


def test_the_order_of_a_dict():
    gains = {"a": 2, "b": 5, "c": 0}

    def change():
        gains["a"], gains["c"] = gains.pop("a"), gains.pop("c")

    follows(lambda x: x * next(iter(gains.values())), change)


def test_an_attribute_that_comes_as_another_goes():
    class Layer:
        gain = 2

    def change():
        del layer.spare
        layer.gain = 5

    layer = Layer()
    layer.spare = 0
    follows(lambda x: x * layer.gain, change)


def test_an_attribute_in_a_format_string():
    holder = Plain(2)
    follows(lambda x: x * int("{0.gain}".format(holder)), lambda: setattr(holder, "gain", 5))  # noqa: UP030, UP032


def test_an_attribute_of_a_tensor_that_is_an_argument():
    f = aj.compile(lambda x: x * getattr(x, "gain", 2))
    found = []
    for gain in None, 5, 5, 7, None, 5:
        x = aj.ones(())
        vars(x).update({"gain": gain} if gain else {})
        found += [f(x).item(), f(x).item()]
    x.gain = 7
    assert (found[::2], found[1::2], f(x).item(), f.traces) == (*[[2, 5, 5, 7, 2, 5]] * 2, 7, 3)


def function_with_attributes():
    return lambda: None


def module_whose_code_runs():
    module = types.ModuleType("settings")
    exec("def run(): pass", vars(module))
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Parameter(aj.ones(())),
        lambda: object.__new__(Slotted),
        lambda: type("Settings", (), {}),
        function_with_attributes,
        module_whose_code_runs,
        threading.local,
    ],
)
def test_an_attribute_that_is_added_later(make):
    holder = make()

    def f(x):
        getattr(holder, "run", int)()
        return x * getattr(holder, "gain", 2)

    follows(f, lambda: setattr(holder, "gain", 5))


def test_a_global_that_only_evaluated_code_names(monkeypatch):
    follows(lambda x: x * eval("GAIN"), lambda: monkeypatch.setitem(globals(), "GAIN", 5))


def test_a_global_that_is_added_later(monkeypatch):
    follows(lambda x: x * globals().get("LATE", 2), lambda: monkeypatch.setitem(globals(), "LATE", 5))


def test_a_tensor_with_attributes_in_the_place_of_one_without():
    holder, tagged = Plain(aj.ones(())), aj.ones(())
    tagged.factor = 5
    follows(
        lambda x: holder.gain * getattr(holder.gain, "factor", 2), lambda: setattr(holder, "gain", tagged)
    )


def test_attributes_that_the_function_gives_to_tensors():
    holder = Plain(None)

    @aj.compile
    def f(x):
        result = x * 2
        holder.gain.seen, result.unit = True, "metres"
        return result

    for _ in range(3):
        holder.gain = aj.ones(())
        assert (f(aj.ones(())).unit, holder.gain.seen) == ("metres", True)
    x = aj.ones(())
    with pytest.raises(aj.TraceError, match="cannot add the attribute seen"):
        aj.compile(lambda x: setattr(x, "seen", True))(x)
    assert not vars(x)
    with pytest.raises(aj.TraceError, match="Tensor in its attribute mask"):
        aj.compile(lambda x: (y := x * 2, setattr(y, "mask", x > 0)))(x)


def test_an_object_that_changes_its_class_or_its_dict():
    first, second = (type("Settings", (), {"gain": gain}) for gain in (2, 5))
    holder, plain = first(), Plain(2)
    follows(lambda x: x * holder.gain, lambda: setattr(holder, "__class__", second))
    follows(lambda x: x * plain.gain, lambda: setattr(plain, "__dict__", {"gain": 5}))


@dataclasses.dataclass
class Record:
    gain: int


@pytest.mark.parametrize(
    "read",
    [
        operator.attrgetter("gain"),
        functools.partial(string.Formatter().format, "{0.gain}"),
        functools.partial(lambda get, name, holder: get(holder, name), getattr, "gain"),
        lambda holder: eval("holder.gain"),
        lambda holder: repr(copy.copy(holder))[-2],
        lambda holder: repr(dataclasses.replace(holder))[-2],
    ],
)
def test_an_attribute_that_only_other_code_names(read):
    holder = Record(2)
    follows(lambda x: x * int(read(holder)), lambda: setattr(holder, "gain", 5))


def test_objects_of_the_standard_library():
    options, template = argparse.Namespace(), string.Template("2")
    follows(lambda x: x * (5 if "fast" in options else 2), lambda: setattr(options, "fast", True))
    follows(lambda x: x * int(template.substitute()), lambda: setattr(template, "template", "5"))


def test_the_level_of_a_logger():
    def f(x):
        return x * (5 if logging.getLogger("guards.inner").isEnabledFor(logging.INFO) else 2)

    logging.getLogger("guards").setLevel(logging.ERROR)
    follows(f, lambda: logging.getLogger("guards").setLevel(logging.INFO))


def test_the_garbage_collector_is_no_part_of_the_function(monkeypatch):
    collections_seen = []
    gc.callbacks.append(lambda phase, info: collections_seen.append(phase))
    try:
        follows(
            lambda x: x * GAIN * bool([[] for _ in range(10_000)]),
            lambda: monkeypatch.setitem(globals(), "GAIN", 5),
        )
    finally:
        gc.callbacks.pop()
    assert gc.isenabled()


def test_arrays_of_objects_and_of_records():
    objects, records = np.array([2], object), np.array([(2,)], [("gain", "i4")])
    record = records[0]
    follows(lambda x: x * objects[0], lambda: objects.fill(5))
    follows(lambda x: x * int(record["gain"]), lambda: records.fill(5))


def test_a_metaclass_a_template_and_a_patched_function(monkeypatch):
    meta, holder, template = type("Meta", (type,), {"gain": 2}), Plain(2), "{0.gain}"
    settings = meta("Settings", (), {})
    follows(lambda x: x * settings.gain, lambda: setattr(meta, "gain", 5))
    follows(lambda x: x * int(template.format(holder)), lambda: setattr(holder, "gain", 5))
    follows(lambda x: aj.abs(x) + 1, lambda: monkeypatch.setattr(aj, "abs", lambda x: x * 4))


def test_catching_the_error_does_not_hide_a_read_of_data():
    def f(x):
        try:
            return x * float(x)
        except Exception:
            return x

    with pytest.raises(aj.TraceError, match=r"test_compile_guards\.py:\d+: .*cannot read"):
        aj.compile(f)(aj.ones(()))


def test_reading_on_in_a_file_raises():
    file = io.StringIO("1\n2\n")
    with pytest.raises(aj.TraceError, match="advances the iterator file"):
        aj.compile(lambda x: x * int(file.readline()))(aj.ones(()))


def test_objects_that_a_call_makes_belong_to_its_caller():
    outside = Plain(0)
    f = aj.compile(lambda: Plain([outside]))
    for _ in range(3):
        result = f()
        assert result.gain == [outside]
        result.gain.append(1)
    with pytest.raises(aj.TraceError, match="inside a Plain"):
        aj.compile(lambda x: Plain(x))(aj.ones(()))


@pytest.mark.parametrize(
    "read",
    [
        lambda settings, other: 2 if settings == other else 5,
        lambda settings, other: 2 if settings in [other] else 5,
        lambda settings, other: 5 - 3 * [settings].count(other),
        lambda settings, _: int(str(settings)[-3]),
        lambda settings, _: int(f"{[settings]}"[-4]),
        lambda settings, _: int(("%s" % settings)[-3]),  # noqa: UP031
        lambda settings, _: int(pprint.pformat(settings)[-3]),
    ],
)
def test_a_namespace_that_is_compared_or_made_text(read):
    settings, other = (types.SimpleNamespace(inner=types.SimpleNamespace(gain=2)) for _ in range(2))
    follows(lambda x: x * read(settings, other), lambda: setattr(settings.inner, "gain", 5))


def test_a_counter_in_a_namespace_costs_no_trace():
    settings, linear = types.SimpleNamespace(gain=2), nn.Linear(1, 1)

    def scale(x, settings):
        return linear(x) * settings.gain if x.ndim == 1 else x

    for function in lambda x: scale(x, settings), lambda x: x * len(f"{settings.gain}"):
        f = aj.compile(function)
        for settings.step in range(3):
            f(aj.ones(1))
        assert f.traces == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda holder, pick=operator.attrgetter: sum(map(pick("gain"), [holder])),
        lambda holder: 5 if b"K\x05" in pickle.dumps(holder, 2) else 2,
        lambda holder: holder.__getstate__()["gain"],
    ],
)
def test_an_attribute_that_only_c_code_reads(read):
    holder = Plain(2)
    follows(lambda x: x * read(holder), lambda: setattr(holder, "gain", 5))


def test_a_shared_number_and_a_polynomial():
    number, line = ctypes.c_int(2), np.polynomial.Polynomial([2])
    follows(lambda x: x * number.value, lambda: setattr(number, "value", 5))
    follows(lambda x: x * float(line(1)), lambda: line.coef.fill(5))


class WeaklySlotted:
    __slots__ = ("__weakref__", "gain")

    def __init__(self):
        self.gain = 2

    def read(self):
        return self.gain


def through_proxy(proxies):
    try:
        return proxies[0].gain
    except ReferenceError:
        return 5


@pytest.mark.parametrize(
    ("make", "refer", "read"),
    [
        (lambda: Plain(2), weakref.ref, lambda reference: reference().gain if reference() else 5),
        (lambda: np.ones(2), weakref.ref, lambda reference: 5 if reference() is None else len(reference())),
        (lambda: Plain(2), lambda target: (weakref.proxy(target),), through_proxy),
        (WeaklySlotted, lambda target: weakref.WeakMethod(target.read), lambda m: m()() if m() else 5),
        (WeaklySlotted, lambda target: weakref.WeakSet([target]), lambda s: 5 - sum(x.gain + 1 for x in s)),
    ],
)
def test_the_target_of_a_weak_reference_may_die(make, refer, read):
    held = [make()]
    reference = refer(held[0])
    follows(lambda x: x * read(reference), held.clear)


def test_the_target_of_a_weak_reference_is_watched_written_and_returned():
    target = WeaklySlotted()
    reference = weakref.ref(target)
    follows(lambda x: x * reference().gain, lambda: setattr(target, "gain", 5))
    f = aj.compile(lambda x: setattr(reference(), "gain", x * 2) or reference())
    for i in range(3):
        assert f(aj.asarray(i)) is target and target.gain.item() == 2 * i
    settings = type("Settings", (), {"gain": 2})()
    proxy = weakref.proxy(settings)
    follows(lambda x: x * proxy.gain, lambda: setattr(type(settings), "gain", 5))


def test_the_default_device_from_the_environment(monkeypatch, device, device_name):
    monkeypatch.setattr(modes, "devices", ())
    monkeypatch.setenv("ADJOIN_DEVICE", device_name)
    creating, other, x = aj.compile(lambda: aj.ones(2)), aj.compile(lambda x: x + 1), aj.ones(2)
    assert creating().device is other(x).device is device
    monkeypatch.setenv("ADJOIN_DEVICE", "meta")
    assert (creating().device.name, other(x).device, other.traces) == ("meta", device, 1)


def template(*path):
    """No constant of the code spells it out."""
    return "{" + ".".join(("0", *path)) + "}"


@pytest.mark.parametrize(
    "read",
    [
        lambda holder: template("inner", "gain").format(holder),
        lambda holder: template("inner", "gain").format(*[holder]),
        lambda holder: str.format(template("inner", "gain"), holder),
        lambda holder: template("inner", "gain").replace("0", "a").format_map({"a": holder}),
        lambda holder: template("inner", "gain").replace("0", "0[a b]").format({"a b": holder}),
        lambda holder: "".join(map(template("inner", "gain").format, [holder])),
        lambda holder: "".join(map(str.format, [template("inner", "gain")], [holder])),
        lambda holder, fill=str.format: functools.partial(fill, template("inner", "gain"))(holder),
        lambda holder: string.Formatter().format(template("inner", "gain"), holder),
    ],
)
def test_a_format_string_that_is_built_in_the_call(read):
    holder = Plain(0)
    holder.inner = Plain(2)
    follows(lambda x: x * int(read(holder)), lambda: setattr(holder.inner, "gain", 5))


def instance():
    return Plain(0)


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(
    "make", [instance, lambda: type("Settings", (), {}), function_with_attributes, module_whose_code_runs]
)
@pytest.mark.parametrize(
    "names",
    [
        lambda holder: dir(holder),
        lambda holder: next(map(dir, [holder])),
        lambda holder, listing=dir: [*itertools.chain(*map(listing, [holder]))],
        lambda holder: dict(inspect.getmembers(holder)),
    ],
)
def test_the_names_of_attributes(names, make, renamed):
    def change():
        holder.fast = True
        if renamed:  # the number of names and the last stay the same
            del holder.slow, holder.last
            holder.last = True

    holder = make()
    holder.slow = holder.last = True
    follows(lambda x: x * (5 if "fast" in names(holder) else 2), change)


def test_dir_sees_what_a_class_gains():
    kind = type("Settings", (), {})
    holder = kind()
    follows(lambda x: x * (5 if "fast" in holder.__dir__() else 2), lambda: setattr(kind, "fast", True))


@pytest.mark.parametrize(
    "read",
    [
        lambda holder: len(dir(holder)),
        lambda holder: len(holder.dir + holder.format),
        lambda holder: int(template("gain").format(holder)),
        lambda holder: int("".join(map("{}".format, [holder.gain]))),
    ],
)
def test_a_counter_costs_no_trace_beside_dir_and_format(read):
    holder = Plain(2)
    holder.dir = holder.format = "a"
    f = aj.compile(lambda x: x * read(holder))
    for holder.count_so_far in range(3):
        assert f(aj.ones(())).item() == read(holder)
    assert f.traces == 1


@dataclasses.dataclass
class Batch:
    items: list


@pytest.mark.parametrize(
    "make", [lambda x: [x], lambda x: {"x": x}, lambda x: (x, 1), lambda x: Batch([x]), lambda x: []]
)
def test_an_argument_that_is_returned_is_the_same_object(make):
    f = aj.compile(lambda x, a, *, nested: (x + 1, a, {"inner": nested["b"][0]}))
    for i in range(3):
        x = aj.asarray(i)
        a, b = make(x + 1), make(x + 2)
        y, first, second = f(x, a, nested={"b": [b]})
        assert y.item() == i + 1 and first is a and second["inner"] is b
    assert f.traces == 1


def test_an_argument_that_was_given_twice_or_copied_is_told_apart():
    f, a, b = aj.compile(lambda a, b: (a, b, list(a), Plain(b))), [1], [1]
    for given in (a, a), (a, b), (b, a):
        first, second, copied, holder = f(*given)
        assert first is given[0] and second is holder.gain is given[1]
        assert copied == [1] and copied is not a and copied is not b
    assert f.traces == 1


def test_an_argument_that_is_stored_is_the_same_object():
    def step(items):
        total, holder.gain = holder.gain[0] + items[0], items
        return total

    holder = Plain([aj.asarray(0)])
    f = aj.compile(step)
    for i in range(4):
        items = [aj.asarray(1)]
        assert f(items).item() == 10 * i + 1 and holder.gain is items
        items[0] = aj.asarray(10 * i + 10)
    assert f.traces == 1


def test_a_trace_does_not_keep_an_argument_that_it_returned():
    f, items = aj.compile(lambda items: items), [aj.ones(2)]
    reference = weakref.ref(f(items)[0])
    del items
    assert reference() is None


def test_state_that_a_first_call_makes_is_itself_beside_a_returned_argument():
    class Holder:
        inner = None

    @aj.compile
    def f(items):
        if holder.inner is None:
            holder.inner = Holder()
            holder.inner.log = []
        return items, holder.inner.log

    holder, items = Holder(), [aj.ones(1)]
    for _ in range(3):
        given, log = f(items)
        assert given is items and log is holder.inner.log
