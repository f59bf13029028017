"""`backward()`, `aj.Gradients` and `aj.grad`. Each op's derivative is tested by the conformance suite."""

import gc
import threading

import numpy as np
import pytest

import adjoin as aj
from adjoin.ops.convolution import conv2d
from adjoin.testing.accuracy import assert_close


def leaf(data):
    return aj.asarray(data, requires_grad=True)


def test_backward_gives_a_gradient_for_each_leaf_that_was_used():
    x, y, unused, constant = leaf([1.0, 2.0]), leaf(3.0), leaf(0.0), aj.ones(2)
    grads = (x * x * y + x * constant).sum().backward()
    assert (len(grads), grads[x].tolist(), grads[y].item()) == (2, [7, 13], 5)
    assert unused not in grads and constant not in grads
    with pytest.raises(KeyError, match="no gradient reached"):
        grads[unused]


def test_requires_grad_can_be_set_and_cleared():
    x, y = aj.ones(()), leaf(2.0)
    x.requires_grad, y.requires_grad = True, False
    assert [(tensor is x, g.item()) for tensor, g in (x * y).backward().items()] == [(True, 2)]
    assert not (x > 0).requires_grad and not x.detach().requires_grad


def test_leaves_that_share_a_cotangent_get_tensors_of_their_own():
    x, y = leaf([1.0]), leaf([2.0])
    upstream = aj.asarray([5.0])
    grads = (x + y).backward(upstream)
    grads[x][0] = 0
    assert (grads[x].item(), grads[y].item(), upstream.item()) == (0, 5, 5)


def test_grad_gives_each_argument_a_tensor_of_its_own():
    to_x, to_y = aj.grad(lambda x, y: (x + y).sum(), (0, 1))(aj.ones(2), aj.ones(2))
    to_x[0] = 0
    assert (to_x.tolist(), to_y.tolist()) == ([0, 1], [1, 1])


def test_wrt_limits_the_gradients_and_may_name_intermediate_results():
    x, y = leaf(2.0), leaf(3.0)
    square = x * x
    grads = (square * y).backward(wrt=iter([square, x]))
    assert (len(grads), grads[square].item(), grads[x].item()) == (2, 3, 12)
    assert len((x * y).backward(wrt=y)) == 1


def test_a_freed_tape_raises_unless_it_was_retained():
    x = leaf(2.0)
    shared = x * x
    assert (shared * 2).backward(retain_graph=True)[x].item() == 8
    assert (shared * 3).backward()[x].item() == 12
    for stale in shared, shared + x, shared + 1:
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            stale.backward()


def test_a_result_of_backward_cannot_be_differentiated():
    x = leaf(2.0)
    gradient = (x**3).backward()[x]
    with pytest.raises(RuntimeError, match=r"aj\.grad"):
        (gradient * x).backward()
    assert (gradient.detach() * x).backward()[x].item() == 12


def test_gradients_have_arithmetic():
    x, y = leaf([3.0]), aj.asarray([1.0], dtype=aj.bfloat16, requires_grad=True)
    first, second = (x * 2).backward(), (x * 4 + y * 8).backward()
    total = aj.Gradients() + first + second
    assert (total[x].item(), total[y].item(), total.norm().item()) == (6, 8, 10)
    for half in total * 0.5, 0.5 * total, total / 2, total * aj.asarray(0.5):
        assert (half[x].item(), half[y].item(), half[y].dtype) == (3, 4, aj.bfloat16)
    assert (first[x].item(), aj.Gradients().norm().item()) == (2, 0)


def test_the_norm_of_half_precision_gradients_does_not_overflow():
    x = aj.asarray([1.0] * 4, dtype=aj.float16, requires_grad=True)
    assert x.backward(aj.full(4, 60000.0)).norm().item() == 120000


def test_no_grad_is_a_block_and_a_decorator():
    x = leaf(1.0)
    doubled = aj.no_grad()(lambda x: x * 2)
    with pytest.raises(ZeroDivisionError), aj.no_grad():
        assert not (x * 2).requires_grad
        raise ZeroDivisionError
    assert [y.requires_grad for y in (doubled(x), doubled(x), x * 2)] == [False, False, True]


def test_modes_belong_to_their_thread():
    x, found = leaf([[3.0]]), []
    thread = threading.Thread(target=lambda: found.append(((x @ x).dtype, (x * x).backward()[x].item())))
    with aj.no_grad(), aj.autocast(aj.bfloat16):
        thread.start()
        thread.join()
    assert found == [(aj.float32, 6)]


def test_grad_to_the_fourth_order():
    function, x = (lambda x: aj.sin(2 * x)), aj.asarray(0.3)
    for expected in 2 * np.cos(0.6), -4 * np.sin(0.6), -8 * np.cos(0.6), 16 * np.sin(0.6):
        function = aj.grad(function)
        assert_close(function(x), expected)


def test_grad_takes_nests_positions_and_auxiliary_results():
    def function(scale, weights, x, *, shift):
        return scale * weights["a"] * x + shift, x + 1

    weights, x = {"a": aj.asarray(2.0), "unused": [aj.ones(2)]}, aj.asarray(3.0)
    (value, aux), (to_weights, to_x) = aj.value_and_grad(function, (1, 2), True)(10, weights, x, shift=1)
    assert [y.item() for y in (value, aux, to_weights["a"], to_x)] == [61, 4, 30, 20]
    assert to_weights["unused"][0].tolist() == [0, 0]
    assert not x.requires_grad


def test_grad_counts_only_the_uses_through_its_argument():
    x = leaf(3.0)
    assert aj.grad(lambda y: y * x)(x).item() == 3
    assert [g.item() for g in aj.grad(lambda a, b: a * b * b, (0, 1))(x, x)] == [9, 18]
    # The inner derivative must not pick up the outer one's perturbation.
    assert aj.grad(lambda a: a * aj.grad(lambda b: a + b)(a))(x).item() == 1


def test_grad_works_inside_no_grad():
    with aj.no_grad():
        value, second = aj.value_and_grad(aj.grad(lambda x: x**3))(leaf(2.0))
    assert [(y.item(), y.requires_grad) for y in (value, second)] == [(12, False), (12, False)]


def test_a_loop_of_grad_on_plain_tensors_keeps_no_history(device):
    x, used = aj.full(1000, 8.0), []
    for _ in range(3):
        value, gradient = aj.value_and_grad(lambda x: (x * x).sum())(x)
        x = x - gradient / 4
        used.append(device.memory().used)
    assert (x[0].item(), x.requires_grad, value.requires_grad) == (1, False, False)
    assert used[2] <= used[1]


def test_auxiliary_results_keep_their_history():
    weight = leaf(3.0)
    _, aux = aj.grad(lambda x: (x * x, x * weight), has_aux=True)(aj.asarray(2.0))
    assert aux.backward()[weight].item() == 2


def test_grad_leaves_the_tape_of_what_it_read():
    x = leaf(2.0)
    square = x * x
    with aj.no_grad():
        assert aj.grad(lambda y: y * square)(x).item() == 4
    assert square.backward()[x].item() == 4


def test_a_gradient_penalty_reaches_the_weights():
    weight = leaf(np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2))
    to_x = aj.grad(lambda x: conv2d(x, weight).sum())(aj.ones((1, 1, 2, 2)))
    grads = aj.square(to_x).sum().backward()
    assert len(grads) == 1
    assert_close(grads[weight], 2 * weight.numpy())


@pytest.mark.parametrize("argument", [3.0, np.ones(2), [aj.ones((), device="meta"), 3.0], object()], ids=type)
def test_grad_refuses_arguments_that_are_not_tensors(argument):
    with pytest.raises(TypeError, match=r"grad: .*aj\.asarray"):
        aj.grad(lambda x, y: x.sum(), argnums=1)(aj.ones(2), argument)


def test_the_tape_keeps_only_what_backward_needs(device):
    x = leaf(np.ones(2**16, np.float32))
    before = device.memory().used
    loss = aj.exp((x + 1) * 0 - x + x).sum()
    assert (device.memory().used - before) // (4 * x.size) == 1
    assert not loss.backward()[x].any()
    assert device.memory().used - before < x.size


def test_steps_leave_memory_flat_without_the_garbage_collector(device):
    x, total = leaf([1.0, 2.0]), aj.zeros(())

    def steps(count):
        nonlocal total, x
        for _ in range(count):
            loss = aj.tanh(x * x).sum()
            gradient = loss.backward()[x]
            total += loss
            with aj.no_grad():
                x -= 0.01 * gradient
        return device.memory().used, len(gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        (used, objects), (later, objects_later) = steps(10), steps(2000)
    finally:
        gc.enable()
    assert later == used
    assert objects_later - objects < 100


def test_the_gradient_of_a_product_survives_its_underflow():
    found = aj.grad(aj.prod)(aj.asarray([1e-30, 1e-30, 2.0]))
    np.testing.assert_allclose(found.numpy(), [2e-30, 2e-30, 0], rtol=1e-6)
