"""What the compiler makes of typical code: how many kernels, how much memory, and in which order."""

import numpy as np
import pytest

import adjoin as aj
from adjoin import nn, optim
from adjoin.backend import External, Kernel
from adjoin.nn import functional as F
from adjoin.testing.reference import ReferenceBackend


class Recording(ReferenceBackend):
    """Keeps the last compiled program. Runs it in a random order that respects only its dependencies."""

    def link(self, program, fixed):
        if program.generic:
            return super().link(program, fixed)
        self.program = program
        rng, order = np.random.default_rng(0), []
        while len(order) < len(program.steps):
            ready = [i for i, s in enumerate(program.steps) if i not in order and set(s.after) <= set(order)]
            order.append(ready[-1] if rng.random() < 0.7 else rng.choice(ready))
        shuffled = type(program)(tuple(program.steps[i] for i in order), program.sizes, False)
        return super().link(shuffled, fixed)


@pytest.fixture
def backend():
    with aj.Device("recording", Recording()) as device:
        yield device.backend


def program_of(backend, function, *shapes):
    aj.compile(function)(*[aj.random.normal(shape) for shape in shapes])
    return backend.program


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: aj.tanh(x * y + 1).T[1:] * 2, [(12, 16), (16,)]),
        (lambda x: F.softmax(x * 2), [(12, 16)]),
        (lambda x, y: F.layer_norm(x + y, 16).astype(aj.bfloat16), [(3, 4, 16), (3, 4, 16)]),
        (lambda x, w, b: F.relu(F.linear(x, w, b)), [(12, 16), (20, 16), (20,)]),
        (lambda x: (x.sum(0), (x * x).sum(0)), [(12, 16)]),
    ],
)
def test_one_kernel_and_no_scratch(backend, function, shapes):
    program = program_of(backend, function, *shapes)
    (step,) = program.steps
    assert len(program.sizes) == len(step.buffers)


def test_short_runs_are_reduced_last_so_that_memory_is_read_in_order(backend):
    data = np.random.default_rng(0).standard_normal((40, 3, 12), "f4")
    found = aj.compile(lambda x: (x.var((0, 2)), x.max((0, 2))))(aj.asarray(data))
    np.testing.assert_allclose(aj.stack(found).numpy(), [data.var((0, 2)), data.max((0, 2))], rtol=1e-5)
    assert [step.work.reduced for step in backend.program.steps] == [(40,), (12,)]


@pytest.mark.parametrize("parts", [2, 7, 48])
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1), (1, 2), (0, 1, 2)])
def test_a_reduction_in_uneven_parts_counts_each_element_once(backend, monkeypatch, parts, axes):
    monkeypatch.setattr(backend, "split", lambda reduction: parts)
    data = np.random.default_rng(0).integers(-99, -1, (101, 97, 3))
    for array, x in (
        (data, aj.asarray(data)),
        (data.T[::-1], aj.flip(aj.asarray(data).permute(2, 1, 0), axis=0)),
    ):
        total, best = aj.compile(lambda x: ((x * 3).sum(axes), x.max(axes)))(x)
        np.testing.assert_array_equal(total, (array * 3).sum(axes))
        np.testing.assert_array_equal(best, array.max(axes))


def test_unused_and_repeated_work_is_dropped(backend):
    program = program_of(backend, lambda x: [aj.exp(x) @ x, (x @ x) + (x @ x)][1], (12, 12))
    assert len(program.steps) == 1


def test_memory_is_reused(backend):
    def chain(x):
        for _ in range(20):
            x = x @ x.T / 64
        return x

    program = program_of(backend, chain, (64, 64))
    assert program.sizes[-1] <= 2 * 64 * 64 * 4
    assert len({step.work for step in program.steps}) == 1


def test_the_gradient_of_a_loss_takes_the_place_of_the_logits(backend):
    labels = aj.arange(64)
    loss = aj.value_and_grad(lambda w, x: F.cross_entropy(x @ w, labels))
    program = program_of(backend, loss, (12, 500), (64, 12))
    assert program.sizes[-1] < 1.1 * 64 * 500 * 4


def test_the_gradient_of_a_loop_over_slices_writes_each_element_once(backend):
    program = program_of(backend, aj.grad(lambda x: sum(aj.sin(row).sum() for row in x)), (40, 16))
    stored = sum(
        np.prod(s.work.parallel) * len(s.work.stores) for s in program.steps if isinstance(s.work, Kernel)
    )
    assert stored == 40 * 16


class Everything(nn.Module):
    def __init__(self):
        self.conv = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.table, self.rnn, self.head = (
            nn.Embedding(5, 4),
            nn.LSTM(4, 12, batch_first=True),
            nn.Linear(12, 5),
        )

    def forward(self, x, labels):
        h = F.max_pool2d(self.conv(x), 3, 2, 1).flatten(2).mT + self.table(labels)[:, None]
        h = self.rnn(F.dropout(h, 0.1))[0]
        return F.cross_entropy(self.head(F.scaled_dot_product_attention(h, h, h).mean(1)), labels)


def test_any_order_that_respects_the_dependencies_is_right(backend):
    def run(wrap):
        aj.device().seed(0)
        model = Everything()
        opt = optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        step = wrap(lambda x, y: opt.step(model(x, y).backward()))
        for _ in range(2):
            step(aj.random.normal((3, 2, 4, 4)), aj.random.randint(0, 5, 3))
        return model.state_dict()

    eager, compiled = run(lambda step: step), run(aj.compile)
    for name in eager:
        np.testing.assert_allclose(compiled[name].numpy(), eager[name].numpy(), rtol=1e-4, atol=1e-5)


def test_an_update_is_made_in_place_by_the_kernel_that_computes_the_gradient(backend):
    model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 20))
    opt = optim.AdamW(model.parameters())
    program = program_of(backend, lambda x: opt.step(aj.sin(model(x)).sum().backward()), (24, 12))
    labels = [step.label for step in program.steps]
    assert sum("matmul" in label and "optimizer_step" in label for label in labels) == 2
    assert "write back" not in labels


def test_a_fast_path_gets_the_layouts_that_it_asks_for():
    class WithProducts(ReferenceBackend):
        def claim(self, op, inputs, outputs, attrs):
            if op != "matmul" or inputs[0].shape != (2, 3):
                return None

            def call(a, b, out, workspace):
                assert len(workspace) >= 100
                a, b, out = (x[:n].view("f4") for x, n in ((a, 24), (b, 48), (out, 32)))
                out.reshape(4, 2).T[...] = a.reshape(3, 2).T @ b.reshape(3, 4)

            return External("by columns", call, ((1, 2), (4, 1)), ((1, 2),), workspace=100)

    a, b = np.arange(6, dtype="f4").reshape(2, 3), np.arange(12, dtype="f4").reshape(4, 3)
    with aj.Device("vendor", WithProducts()):
        f = aj.compile(lambda a, b: (a + 1) @ b.T)
        np.testing.assert_array_equal(f(aj.asarray(a), aj.asarray(b)).numpy(), (a + 1) @ b.T)
        assert "by columns" in f.explain()
        assert (aj.ones((3, 3)) @ aj.ones((3, 1))).tolist() == [[3]] * 3


@pytest.mark.parametrize("agrees", [True, False])
def test_a_fast_path_may_write_into_a_concatenation(agrees):
    class WithProducts(Recording):
        def claim(self, op, inputs, outputs, attrs):
            if op != "matmul":
                return None
            strides = outputs[0].strides if agrees else (4, 1)

            def call(a, b, out):
                a, b = a[:24].view("f4").reshape(2, 3), b[:48].view("f4").reshape(3, 4)
                np.ndarray((2, 4), "f4", out, strides=[4 * stride for stride in strides])[...] = a @ b

            return External("strided", call, ((3, 1), (4, 1)), (strides,))

    def joined(xp, a, b, c):
        return xp.concat([(a @ b).reshape(2, 2, 2), (a @ c).reshape(2, 2, 2)], axis=1)

    arrays = [
        np.random.default_rng(i).random(shape, "f4") for i, shape in enumerate([(2, 3), (3, 4), (3, 4)])
    ]
    with aj.Device("vendor", WithProducts()) as device:
        found = aj.compile(lambda *tensors: joined(aj, *tensors))(*map(aj.asarray, arrays))
    np.testing.assert_array_equal(found.numpy(), joined(np, *arrays))
    assert len(device.backend.program.steps) == (2 if agrees else 4)


def test_a_very_long_chain_compiles():
    def chain(x):
        for _ in range(20_000):
            x = x + 1
        return x

    assert aj.compile(chain)(aj.zeros(2)).tolist() == [20_000] * 2


class Welcoming(Recording):
    """Takes every absorbed kernel, and checks that it gets none but those that it was offered."""

    offered = ()

    def split(self, reduction):
        return reduction.length // 12 if reduction.passed_by else 1

    def welcomes(self, kernel):
        self.offered = [*self.offered, kernel]
        return True

    def link(self, program, fixed):
        for kernel in (step.work for step in program.steps if isinstance(step.work, Kernel)):
            if kernel.tallies or sum(node.op == "dot" for node in kernel.nodes) > 1:
                assert outline(kernel) in map(outline, self.offered)
        return super().link(program, fixed)


def outline(kernel):
    """All of a kernel but which of its buffers are one."""
    return kernel.shape, [store.access.strides for store in kernel.stores], [node.op for node in kernel.nodes]


@pytest.mark.parametrize("autocast", [None, aj.bfloat16])
@pytest.mark.parametrize("rows", [(48,), (3, 24), (5, 14)])
def test_sums_down_columns_are_tallied_by_the_kernels_that_go_along_the_rows(rows, autocast):
    with aj.Device("welcoming", Welcoming()) as device:
        body = nn.LayerNorm(16), nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16)
        model = nn.Sequential(nn.Linear(16, 16), nn.Residual(nn.Sequential(*body)), nn.RMSNorm(16))
        x = aj.random.normal((*rows, 16))

    def gradients(x):
        with aj.autocast(autocast):
            grads = aj.sin(model(x)).sum().backward()
        return [grads[p] for p in model.parameters()]

    for found, expected in zip(aj.compile(gradients)(x), gradients(x)):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-5)
    tallies = sum(len(step.work.tallies) for step in device.backend.program.steps)
    assert tallies == 6 or rows == (5, 14)  # there, some of the parts span two axes


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("batch", [1, 5])
def test_a_cell_is_the_epilogue_of_its_gates_products(layer, batch):
    def results(backend):
        with aj.Device("either", backend) as device:
            device.seed(0)
            rnn, x = layer(6, 12), aj.random.normal((4, batch, 6))

        def run(x):
            out = rnn(x)[0]
            return [out, *aj.sin(out).sum().backward().values()]

        return aj.compile(run)(x), [step.work for step in backend.program.steps]

    (expected, plain), (found, fused) = results(Recording()), results(Welcoming())
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a.detach().numpy(), b.detach().numpy(), rtol=1e-5, atol=1e-6)
    gates = 4 if layer is nn.LSTM else 3
    assert sum([node.op for node in work.reductions] == ["dot"] * gates for work in fused) == 4
    assert len(fused) <= len(plain) - 4


AROUND_ROWS = [
    lambda x, y, w: x @ w,
    lambda x, y, w: (lambda a, b: aj.tanh(a) * b + y)(*aj.split(x @ aj.concat([w, w.T], axis=1), 2, axis=1)),
    lambda x, y, w: (lambda p: aj.concat([p[:, 8:] * p[:, :8], p[:, :8]], axis=1))(x @ w + y),
    lambda x, y, w: (lambda p: aj.tile(p[:, :4] * p[::-1, 4:8] - p[:, 12:], (1, 4)))(x @ w),
    lambda x, y, w: (lambda p: aj.concat([p[:12] * p[12:], y[12:]]))(x @ w),
    lambda x, y, w: (lambda p: aj.repeat(p[:, ::2] * p[:, 1::2], 2, axis=1))(x @ w),
    lambda x, y, w: x - x.mean(1, keepdims=True),
    lambda x, y, w: F.layer_norm(x, 16, w[0], w[1]) + y,
    lambda x, y, w: F.softmax(x) + (x * y).sum(0) / 24,
    lambda x, y, w: y - aj.concat([F.softmax(x[:12]), y[:12]]).mean(0),
    lambda x, y, w: aj.sin(x) * w[2] + y[::-1],
    lambda x, y, w: x.T.reshape(24, 16),
]


@pytest.mark.parametrize("seed", range(12))
def test_absorbed_kernels_give_what_their_parts_do(seed):
    def results(backend):
        rng = np.random.default_rng(seed)
        with aj.Device("either", backend):
            state = [aj.asarray(rng.normal(0, 0.3, shape)) for shape in [(24, 16), (24, 16), (16, 16)]]
        picks = rng.integers(1000, size=(6, 3))

        def loss(x, y, w):
            values = [x, y]
            for step, back, other in picks:
                function = AROUND_ROWS[step % len(AROUND_ROWS)]
                values.append(function(values[-1 - back % 2], values[other % len(values)], w))
            return aj.sin(values[-1] + values[-2]).sum(), values

        @aj.compile
        def step():
            gradients, values = aj.grad(loss, (0, 1, 2), has_aux=True)(*state)
            state[0][...], state[1][:, :8] = values[-1], values[2][:, 8:]
            state[2] -= gradients[2]
            return gradients[0]

        return [step(), *state]

    for found, expected in zip(results(Welcoming()), results(Recording())):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: F.softmax(x + y.swapaxes(0, 1)).sum((0, 1)), [(6, 24, 16), (24, 6, 16)]),
        (
            lambda x, w: (lambda a, b, _, d: a * aj.tanh(b) * d)(*aj.split(x @ w, 4, axis=1)),
            [(5, 12), (12, 16)],
        ),
    ],
)
def test_a_kernel_is_offered_without_the_stores_that_absorbing_makes_needless(function, shapes):
    with aj.Device("welcoming", Welcoming()) as device:
        tensors = [aj.random.normal(shape) for shape in shapes]
    found = aj.compile(function)(*tensors)
    assert len(device.backend.offered[-1].stores) == 1
    np.testing.assert_allclose(found.numpy(), function(*tensors).numpy(), rtol=1e-5, atol=1e-6)


def test_an_eager_only_fast_path_gives_way_to_fusion():
    calls = []

    class WithProducts(Recording):
        def claim(self, op, inputs, outputs, attrs):
            if op == "matmul":
                return External(
                    "vendor", lambda *_: calls.append(op), (None, None), ((4, 1),), eager_only=True
                )

    with aj.Device("vendor", WithProducts()) as device:
        a, b = aj.ones((2, 3)), aj.ones((3, 4))
    assert aj.compile(lambda a, b: a @ b + 1)(a, b).tolist() == [[4] * 4] * 2
    assert len(device.backend.program.steps) == 1 and not calls
    a @ b
    assert calls == ["matmul"]
