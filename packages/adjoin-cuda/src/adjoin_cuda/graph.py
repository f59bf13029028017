"""Compiled programs: one CUDA graph, whose edges are the true dependencies between steps."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p, pointer

from adjoin.backend import Program, Ref
from adjoin_cuda import driver, nodes, schedule, tensor_maps
from adjoin_cuda.codegen import Launch, assemble, generate
from adjoin_cuda.codegen.code import ceil_div
from adjoin_cuda.context import Context
from adjoin_cuda.memory import Buffer, Pool
from adjoin_cuda.staging import stage
from adjoin_cuda.tasks import Task, lower

_RELAXED_CAPTURE = 2  # CUstreamCaptureMode: other threads carry on meanwhile
_SET_DEPENDENCIES = 1
_HEAVY = ("product", "attention", "columns")
"""The kinds of kernel in which a block or two keep a processor busy."""
_MOST_SPREAD = 2


class _KernelNode:
    def __init__(self, launch: Launch, function: c_void_p, buffers: Sequence[Ref]) -> None:
        launch.check_grid()
        self.launch, self.buffers = launch, buffers
        self.argument = c_char_p()
        grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
        self.params = byref(
            driver.KernelNodeParams(function, grid, block, launch.shared, pointer(self.argument))
        )
        self.handle = c_void_p()

    def bind(self, slots: Sequence[int]) -> None:
        addresses = [slots[slot] + offset for slot, offset in self.buffers]
        self.argument.value = tensor_maps.arguments(self.launch, addresses)


class Graph:
    """Calling it runs the program. Nodes that use a slot are updated when that slot has moved."""

    def __init__(self, context: Context, pool: Pool, program: Program, fixed: Mapping[int, Buffer]) -> None:
        self._context = context
        self._early = context.target.arch >= 90 and context.driver_version >= 12030
        """Whether a kernel can start while those before it still run."""
        self._moving = [slot for slot in range(len(program.sizes)) if slot not in fixed]
        staged = stage(program, fixed)
        added = range(len(program.sizes), len(staged.sizes))
        self._held = {**fixed, **{slot: pool.allocate(staged.sizes[slot]) for slot in added}}
        self._slots = [self._held[s].address if s in self._held else 0 for s in range(len(staged.sizes))]
        self._last: list[int] = [0] * len(self._moving)
        self._users: dict[int, set[_KernelNode]] = {slot: set() for slot in self._moving}

        tasks = schedule.arrange(lower(staged, context.target))
        kernels = self._kernel_nodes(tasks)
        with context.capture_lock:
            graph = self._build(tasks, kernels)
        self._executable = c_void_p()
        weakref.finalize(self, _destroy, context, graph, self._executable).atexit = False
        driver.call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64(0))
        self._launch = driver.library().cuGraphLaunch
        self._update = driver.library().cuGraphExecKernelNodeSetParams_v2

    def __call__(self, given: Sequence[Buffer]) -> None:
        context = self._context
        context.enter()
        addresses = [buffer.address for buffer in given]
        if addresses != self._last:
            self._move(addresses)
        if status := self._launch(self._executable, context.stream):
            driver.check(status, "launching a graph")

    def _move(self, addresses: list[int]) -> None:
        stale: set[_KernelNode] = set()
        for slot, old, new in zip(self._moving, self._last, addresses):
            if old != new:
                self._slots[slot] = new
                stale |= self._users[slot]
        self._last = [-1] * len(addresses)  # if this is interrupted, the next call updates all
        for node in stale:
            node.bind(self._slots)
            if status := self._update(self._executable, node.handle, node.params):
                driver.check(status, "updating a graph")
        self._last = addresses

    def _kernel_nodes(self, tasks: Sequence[Task]) -> dict[int, _KernelNode]:
        works = {task.work for task in tasks if isinstance(task.work, tuple)}
        launches = {work: self._spread(assemble(work), work[0].kind) for work in works}
        functions = dict(zip(launches, self._context.functions(launches.values())))
        kernels = {}
        for i, task in enumerate(tasks):
            if isinstance(task.work, tuple):
                kernels[i] = node = _KernelNode(launches[task.work], functions[task.work], task.buffers)
                node.bind(self._slots)
                for slot in self._users.keys() & {ref.slot for ref in task.buffers}:
                    self._users[slot].add(node)
        return kernels

    def _spread(self, launch: Launch, kind: str) -> Launch:
        """`launch`, with enough shared memory that no processor takes more than its share of the blocks.

        A kernel that starts early would otherwise crowd onto the few processors that are free by then.
        """
        processors = self._context.target.processors
        share = ceil_div(launch.blocks, processors)
        if not self._early or kind not in _HEAVY or share > _MOST_SPREAD or 2 * launch.blocks <= processors:
            return launch
        return launch._replace(shared=max(launch.shared, self._context.most_shared // (share + 1) + 1024))

    def _build(self, tasks: Sequence[Task], kernels: Mapping[int, _KernelNode]) -> c_void_p:
        """Libraries add their nodes by stream capture; ours go straight into the graph being captured."""
        stream = self._context.capture_stream
        ends: list[list[int]] = []  # the last nodes of each task
        with _capture(stream) as graph:
            for i, task in enumerate(tasks):
                before = list(dict.fromkeys(node for earlier in task.after for node in ends[earlier]))
                if isinstance(task.work, tuple):
                    ends.append([self._add_kernel(graph, kernels[i], before)])
                else:
                    _continue_from(stream, before)
                    task.work(stream, [self._slots[slot] + offset for slot, offset in task.buffers])
                    ends.append(_capture_state(stream)[1])
            awaited = {earlier for task in tasks for earlier in task.after}
            _continue_from(
                stream, list({node for i, own in enumerate(ends) if i not in awaited for node in own})
            )
        if self._early:
            self._replace_memsets(graph)
        return graph

    def _replace_memsets(self, graph: c_void_p) -> None:
        """A library's memset between two kernels leaves the card idle for microseconds. A kernel does not."""
        for old, kernel, address in nodes.small_memsets(graph):
            launch = assemble([generate(kernel, self._context.target, generic=True)])
            node = _KernelNode(launch, self._context.functions([launch])[0], [Ref(0, 0)])
            node.bind([address])
            before, after = nodes.remove(old)
            new = self._add_kernel(graph, node, before)
            for follower in after:
                nodes.connect(graph, [new], follower, early=False)

    def _add_kernel(self, graph: c_void_p, node: _KernelNode, before: list[int]) -> int:
        early = self._early and bool(before)
        dependencies = driver.array([] if early else before)
        node.handle = driver.create("cuGraphAddKernelNode_v2", graph, *dependencies, node.params)
        address = node.handle.value or 0
        if early:
            nodes.connect(graph, before, address, early=True)
        return address


@contextlib.contextmanager
def _capture(stream: c_void_p) -> Iterator[c_void_p]:
    driver.call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
    graph = _capture_state(stream)[0]
    try:
        yield graph
    except BaseException:
        if driver.library().cuStreamEndCapture(stream, byref(graph)) == 0:
            driver.library().cuGraphDestroy(graph)
        raise
    driver.call("cuStreamEndCapture", stream, byref(graph))


def _capture_state(stream: c_void_p) -> tuple[c_void_p, list[int]]:
    """The graph being captured, and the nodes that the stream's next work would follow."""
    graph, last, count = c_void_p(), POINTER(c_void_p)(), c_size_t()
    driver.call(
        "cuStreamGetCaptureInfo_v2", stream, byref(c_int()), None, byref(graph), byref(last), byref(count)
    )
    return graph, [last[i] for i in range(count.value)]


def _continue_from(stream: c_void_p, last: list[int]) -> None:
    driver.call("cuStreamUpdateCaptureDependencies", stream, *driver.array(last), _SET_DEPENDENCIES)


def _destroy(context: Context, graph: c_void_p, executable: c_void_p) -> None:
    if not context.forked:
        driver.library().cuGraphExecDestroy(executable)
        driver.library().cuGraphDestroy(graph)
