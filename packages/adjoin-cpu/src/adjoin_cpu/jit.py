"""From LLVM IR to the address of a function."""

import hashlib
import os
import threading
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from adjoin.backend import DiskCache
from adjoin_cpu.ir import ENTRY
from adjoin_cpu.target import Target

_OPTIMIZATION = 2

# A fork waits for this lock, so that no child inherits a compiler that is in the middle of its work.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, _OPTIMIZATION, reloc="static" if target.is_x86 else "default", jit=True
    )


_machine = cache(_new_machine)


def object_code(source: str, target: Target) -> bytes:
    """Compiles a module. It is already vectorised and its invariants hoisted, so few passes run."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_dead_code_elimination_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
        code: bytes = machine.emit_object(module)
        return code


class Jit:
    """The code loaded for one target. It is never unloaded, since workers may be inside it at any time."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.compilations = 0
        """How many modules were found neither in memory nor on disk."""
        self._addresses: dict[str, int] = {}
        self._objects: list[bytes] = []  # the engine refers to them without copying
        self._context = f"{target} {llvmlite.__version__} {llvm.llvm_version_info} O{_OPTIMIZATION} static"
        empty = llvm.parse_assembly(f'target triple = "{_machine(target).triple}"')
        self._engine = llvm.create_mcjit_compiler(empty, _new_machine(target))

    def address(self, source: str) -> int:
        """Where the function named `ENTRY` in `source` is."""
        with _lock:
            if source not in self._addresses:
                self._addresses[source] = self._load(source)
            return self._addresses[source]

    def _load(self, source: str) -> int:
        name = "adjoin_" + hashlib.sha256(source.encode()).hexdigest()[:32]
        source = source.replace(f"@{ENTRY}(", f"@{name}(")
        disk = DiskCache("cpu", self._context)
        code = disk.get(source)
        if code is None:
            code = object_code(source, self.target)
            disk.put(source, code)
            self.compilations += 1
        self._objects.append(code)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        address: int = self._engine.get_function_address(name)
        return address


_jits: dict[Target, Jit] = {}


def jit_for(target: Target) -> Jit:
    """The process's one `Jit` for `target`."""
    with _lock:
        if target not in _jits:
            _jits[target] = Jit(target)
        return _jits[target]
