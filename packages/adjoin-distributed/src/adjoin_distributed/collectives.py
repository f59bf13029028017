"""The all-reduce as an op.

Ranks must start their collectives in one order, whatever the compiler makes of each rank's step. So each
takes a token and gives the next. The token is state, like a parameter: no collective is dropped, merged with
another or moved past one, while all other work is free to overlap them.
"""

import zlib
from collections.abc import Sequence

import adjoin as aj
from adjoin import Tensor
from adjoin.backend import External
from adjoin.compiler.builder import Builder
from adjoin.compiler.stages import Call
from adjoin.core.device import Device
from adjoin.core.graph import Attrs
from adjoin.core.op import Op
from adjoin.core.value import Spec, Value
from adjoin_distributed.transports import Kind, Transport


class _AllReduce(Op):
    def infer(self, specs: Sequence[Spec], attrs: Attrs, device: Device) -> Sequence[Spec]:
        return specs

    def lower(self, builder: Builder, values: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        # In place: an operand that it freed would be reused by later work, which would then wait for it.
        outputs = [builder.revision(x, x.spec.plain().strides) for x in values]
        call = attrs["transport"].all_reduce(attrs["kind"], values[1].spec.size, values[1].spec.dtype)
        work = External(self.name, call, (), tuple(x.spec.strides for x in outputs), urgent=True)
        builder.add(Call(work, outputs, [], outputs, self.name))
        return outputs


_all_reduce = _AllReduce("all_reduce")


def all_reduce(transport: Transport, token: Tensor, x: Tensor, kind: Kind = "sum") -> list[Tensor]:
    """For definitions: the next token, and `x` combined over the ranks."""
    return _all_reduce.apply([token, x], {"transport": transport, "kind": kind})


def tag_of(subject: object) -> int:
    """A number for what an exchange is about, which is the same in every process."""
    return zlib.crc32(repr(subject).encode())


def header(transport: Transport, token: Tensor, fault: Tensor, tag: int) -> list[Tensor]:
    """For definitions: what every exchange begins with. Gives the next token, and the header.

    It has one size, so it pairs up even between ranks that are out of step.
    """
    own = aj.stack([fault, aj.full_like(fault, tag), aj.full_like(fault, -tag)])
    return all_reduce(transport, token, own, "header")
