"""Notes the arithmetic and the memory traffic of everything that is launched: eager, compiled or replayed."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.cuda import CUDAGraph
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from . import runtime
from .libraries import tensors_in

_OVERWRITES_FIRST = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "bernoulli_", "uniform_", "normal_")
_GATHERS = ("index", "index_select", "gather", "embedding")


@dataclass(frozen=True)
class Work:
    name: str
    launches: int
    bytes: float
    flops: float = 0
    """Counted only for library ops: convolutions, products and attention."""
    in_graph: bool = False


entries: list[Work] = []
replays: list[CUDAGraph] = []
recordings: list[int] = []
"""The launches in each CUDA graph that has been recorded."""


def install() -> None:
    _follow_graphs()
    _NoteOperators().__enter__()


class _NoteOperators(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch.compile would fall back to eager.

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, before = kwargs or {}, runtime.launches.value
        result = op(*args, **kwargs)
        if launches := runtime.launches.value - before:
            formula = flop_registry.get(op.overloadpacket)
            flops = formula(*args, **kwargs, out_val=result) if formula else 0
            entries.append(Work(str(op.overloadpacket), launches, _traffic(op, args, result), flops))
        return result


def _traffic(op: OpOverload, args: Any, result: Any) -> int:
    """Bytes, if each argument is read once and each result written once."""
    name, read = op.overloadpacket.__name__, args
    if name in _OVERWRITES_FIRST or name.startswith("new_") or name.endswith("_like"):
        read = args[1:]
    elif name in _GATHERS:
        read = (result, args[1:])
    elif name.startswith("native_batch_norm") and any(x is True for x in args):
        read = (args, args)  # In training, one pass sums and another applies.
    changed = [x for x, formal in zip(args, op._schema.arguments, strict=False) if formal.is_write]
    return sum(_size(x) for x in tensors_in((read, changed or result)) if x.is_cuda)


def _size(x: Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())  # A broadcast tensor is larger than its memory.


def _follow_graphs() -> None:
    """Work that a CUDA graph captures is not done then, but at each replay."""
    begin, end, replay = CUDAGraph.capture_begin, CUDAGraph.capture_end, CUDAGraph.replay

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        graph.began = len(entries), runtime.launches.value

    def capture_end(graph: Any) -> None:
        first, runtime.launches.value = graph.began
        graph.work = [replace(work, in_graph=True) for work in entries[first:]]
        recordings.append(len(graph.work))
        del entries[first:]
        end(graph)

    def noted_replay(graph: Any) -> None:
        replay(graph)
        replays.append(graph)
        entries.extend(graph.work)

    CUDAGraph.capture_begin, CUDAGraph.capture_end, CUDAGraph.replay = capture_begin, capture_end, noted_replay
