"""What is compiled, and how. The accelerate config decides."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from importlib import import_module
from time import perf_counter
from typing import Any, Protocol, Self, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn

from ssl_models.core import distributed
from ssl_models.core.errors import UserError
from ssl_models.training.machine.installation import require_compiler

log = logging.getLogger(__name__)

_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""For each of Inductor's modes that uses CUDA graphs, the same one without them."""

_OPTIONS_FOR_SPEED = (
    # Otherwise our BatchNorm keeps the traced backward pass out of the cache, and each resume derives it again.
    ("torch._functorch.config", "autograd_cache_allow_custom_autograd_functions", True),
    # A graph whose sizes vary would be recorded anew for each. Partitioning would also take loop indices for such
    # sizes, and so leave nearly every kernel outside the CUDA graphs.
    ("torch._inductor.config", "triton.cudagraph_skip_dynamic_graphs", True),
    ("torch._inductor.config", "graph_partition", False),
)

_SECONDS_BETWEEN_REPORTS = 15


class _Views(Protocol):
    def compile_rendering(self, **options: Any) -> None: ...

    def to(self, device: torch.device, /) -> Self: ...


V = TypeVar("V", bound=_Views)


def is_compiled(accelerator: Accelerator) -> bool:
    """Return whether the accelerate config asks for compilation."""
    return bool(accelerator.state.dynamo_plugin.backend != DynamoBackend.NO)


def configure_compiler(accelerator: Accelerator) -> None:
    """Set the options of Dynamo and Inductor that our models need, if the job is compiled.

    They are private to torch. Where a release lacks one that results depend on, the job runs uncompiled.
    """
    if not is_compiled(accelerator):
        return
    set_options_for_speed()
    try:
        keep_collectives_whole_and_in_order()
    except (ImportError, AttributeError) as error:
        if accelerator.num_processes > 1:
            log.warning(f"This torch cannot compile several processes safely ({error}), so nothing is compiled.")
            accelerator.state.dynamo_plugin = replace(accelerator.state.dynamo_plugin, backend=DynamoBackend.NO)


def set_options_for_speed() -> None:
    """Set those of `_OPTIONS_FOR_SPEED` that this torch has."""
    for module, path, value in _OPTIONS_FOR_SPEED:
        *owners, name = path.split(".")
        with suppress(ImportError, AttributeError):
            setattr(reduce(getattr, owners, import_module(module)), name, value)


def keep_collectives_whole_and_in_order() -> None:
    """Set the options without which several compiled processes would hang, or exchange the wrong tensors."""
    from torch._inductor import config as inductor_config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class ChainCollectives(CustomGraphPass):
        """Keeps the collectives in their order. Inductor could otherwise order them differently on each process."""

        def __call__(self, graph: torch.fx.Graph) -> None:
            distributed.chain_collectives(graph)

        def uuid(self) -> str:
            """Return this pass's part of the cache's key. It also covers the collectives' backward pass."""
            return inspect.getsource(distributed)

    # Splitting the graph at DDP's buckets would cut through the cross-process BatchNorm's backward.
    torch._dynamo.config.optimize_ddp = False
    inductor_config.post_grad_custom_post_pass = ChainCollectives()


def _compile_options(accelerator: Accelerator, cuda_graphs: bool = False) -> dict[str, Any]:
    """Return the arguments of `torch.compile` that the accelerate config asks for, once this machine can compile.

    A CUDA graph overwrites its outputs when it runs again, so only a step's one pass through the model takes one.
    """
    plugin = accelerator.state.dynamo_plugin
    if plugin.use_regional_compilation:
        raise UserError(
            "The accelerate config asks for regional compilation, which these scripts do not offer: a model is "
            "compiled whole. Leave out dynamo_use_regional_compilation."
        )
    if plugin.backend == DynamoBackend.INDUCTOR:
        require_compiler(accelerator.device)
    options = plugin.to_kwargs()
    if not cuda_graphs and options.get("mode") in _WITHOUT_CUDA_GRAPHS:
        options["mode"] = _WITHOUT_CUDA_GRAPHS[options["mode"]]
    return options


def compiled_if_wanted(function: Callable[..., Any], accelerator: Accelerator) -> Callable[..., Any]:
    """Return `function`, compiled if the accelerate config asks for compilation."""
    if not is_compiled(accelerator):
        return function
    return torch.compile(function, **_compile_options(accelerator))


def prepare_views(views: V, accelerator: Accelerator) -> V:
    """Move the views to the device, and compile them if the model is compiled.

    They stay outside autocast, which has too few digits for pixels.
    """
    if is_compiled(accelerator):
        views.compile_rendering(**_compile_options(accelerator))
    return views.to(accelerator.device)


def prepare_model(model: nn.Module, accelerator: Accelerator, accumulation_steps: int) -> Any:
    """Return `model` as Accelerate prepares it, with CUDA graphs only where a step is one pass through it."""
    if not is_compiled(accelerator):
        return accelerator.prepare_model(model)
    plugin = accelerator.state.dynamo_plugin
    is_one_pass = accumulation_steps == 1 and accelerator.num_processes == 1
    if plugin.mode in _WITHOUT_CUDA_GRAPHS and not is_one_pass:
        log.info("CUDA graphs are not used, as they need one process and no gradient accumulation.")
    mode = _compile_options(accelerator, cuda_graphs=is_one_pass).get("mode", plugin.mode)
    accelerator.state.dynamo_plugin = replace(plugin, mode=mode)
    try:
        return accelerator.prepare_model(model)
    finally:
        accelerator.state.dynamo_plugin = plugin


@contextmanager
def showing_compilation(show: Callable[[str], None]) -> Iterator[None]:
    """Call `show` with the compiler's progress while the block runs, since a first step can take minutes."""
    began = perf_counter()
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(_SECONDS_BETWEEN_REPORTS):
            graphs = ""
            with suppress(AttributeError):
                graphs = f", {torch._dynamo.utils.counters['stats']['unique_graphs']} graph(s) so far"
            show(f"compiling for {perf_counter() - began:.0f} s{graphs}")

    show("compiling")
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
