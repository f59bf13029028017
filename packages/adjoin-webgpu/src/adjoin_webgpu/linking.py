"""From a program to a function that runs it: pipelines, grids, and the windows of memory that they see."""

import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import wgpu

from adjoin.backend import External, Program, Ref, Run, Step
from adjoin_webgpu.codegen import Shader, Target, ceil_div, generate, module_text
from adjoin_webgpu.memory import Allocator, Buffer
from adjoin_webgpu.queue import Dispatch, Queue

_MOST_BIND_GROUPS = 8192


class _Launch(NamedTuple):
    """A dispatch whose buffers are still to be named."""

    shader: Shader
    pipeline: wgpu.GPUComputePipeline
    grid: tuple[int, int]
    refs: tuple[Ref, ...]
    label: str


class Linker:
    def __init__(self, queue: Queue, allocator: Allocator, target: Target) -> None:
        self.pipelines: WeakValueDictionary[str, wgpu.GPUComputePipeline] = WeakValueDictionary()
        self._queue, self._device, self._allocator, self._target = queue, queue.device, allocator, target
        self._layouts: dict[int, wgpu.GPUBindGroupLayout] = {}
        self._uniform = lru_cache(_MOST_BIND_GROUPS)(self._new_uniform)

    def link(self, program: Program, fixed: Mapping[int, Buffer]) -> Run:
        self._queue.check_process()
        launches, fixed = self._launches(program), dict(fixed)
        free = [slot for slot in range(len(program.sizes)) if slot not in fixed]
        settled = [
            self._bind(each, fixed) if fixed.keys() >= dict(each.refs).keys() else None for each in launches
        ]

        def run(buffers: Sequence[Buffer]) -> None:
            self._queue.check_process()
            slots = fixed | dict(zip(free, buffers))
            dispatches = [known or self._bind(launch, slots) for known, launch in zip(settled, launches)]
            self._queue.dispatch(dispatches, at_once=not program.generic)

        return run

    def _launches(self, program: Program) -> list[_Launch]:
        shaders = [(step, each) for step in program.steps for each in self._shaders(step, program.generic)]
        pipelines = {shader.text: self.pipelines.get(shader.text) for _, shader in shaders}
        new = {each.text: self._layout(len(each.reach)) for _, each in shaders if not pipelines[each.text]}
        with ThreadPoolExecutor() as pool:
            pipelines.update(zip(new, (pool.map if len(new) > 1 else map)(self._compile, new, new.values())))
        self.pipelines.update(pipelines)
        return [
            _Launch(shader, pipelines[shader.text], self._grid(shader.groups), step.buffers, step.label)
            for step, shader in shaders
        ]

    def _shaders(self, step: Step, generic: bool) -> Sequence[Shader]:
        assert not isinstance(step.work, External)
        return generate(step.work, self._target, generic)

    def _grid(self, groups: int) -> tuple[int, int]:
        rows = ceil_div(groups, self._device.limits["max-compute-workgroups-per-dimension"])
        return ceil_div(groups, rows), rows

    def _layout(self, buffers: int) -> wgpu.GPUBindGroupLayout:
        """All buffers are writable: one block, such as an arena, cannot be bound both ways at once."""
        if buffers not in self._layouts:
            entries = [
                wgpu.BindGroupLayoutEntry(
                    binding=i, visibility=wgpu.ShaderStage.COMPUTE, buffer=wgpu.BufferBindingLayout(type=kind)
                )
                for i, kind in enumerate(["storage"] * buffers + ["uniform"])
            ]
            self._layouts.setdefault(buffers, self._device.create_bind_group_layout(entries=entries))
        return self._layouts[buffers]

    def _compile(self, text: str, layout: wgpu.GPUBindGroupLayout) -> wgpu.GPUComputePipeline:
        device = self._device
        return device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute=wgpu.ProgrammableStage(module=device.create_shader_module(code=module_text(text))),
        )

    def _bind(self, launch: _Launch, slots: Mapping[int, Buffer]) -> Dispatch:
        if launch.shader.counted >= 2**31:
            raise MemoryError(f"{launch.label}: {launch.shader.counted:,} elements are too many for WebGPU")
        places = [(slots[slot].block, slots[slot].start + offset) for slot, offset in launch.refs]
        key, known = (launch.shader.numbers, launch.shader.reach, *places), self._allocator.bind_groups
        if (bindings := known.get(key)) is None:
            if len(known) >= _MOST_BIND_GROUPS:
                known.clear()
            bindings = known[key] = self._new_bind_group(launch, places)
        return Dispatch(launch.pipeline, bindings, launch.grid)

    def _new_bind_group(
        self, launch: _Launch, places: Sequence[tuple[wgpu.GPUBuffer, int]]
    ) -> wgpu.GPUBindGroup:
        """A window starts on the adapter's own boundary, and the shader is told how far in its buffer is."""
        limits = self._device.limits
        largest = limits["max-storage-buffer-binding-size"]
        skips = [start % limits["min-storage-buffer-offset-alignment"] for _, start in places]
        windows = []
        for (block, start), skip, reach in zip(places, skips, launch.shader.reach):
            size = skip + min(reach, block.size - start)
            if size > largest:
                raise MemoryError(
                    f"{launch.label}: an operand spans {size:,} bytes, and the adapter binds only {largest:,}"
                )
            windows.append(wgpu.BufferBinding(buffer=block, offset=start - skip, size=size))
        numbers = self._uniform(struct.pack(f"{len(skips)}I", *skips) + launch.shader.numbers)
        entries = [
            wgpu.BindGroupEntry(binding=i, resource=resource)
            for i, resource in enumerate([*windows, numbers])
        ]
        return self._device.create_bind_group(layout=self._layout(len(places)), entries=entries)

    def _new_uniform(self, data: bytes) -> wgpu.GPUBuffer:
        return self._device.create_buffer_with_data(data=data, usage=wgpu.BufferUsage.UNIFORM)
