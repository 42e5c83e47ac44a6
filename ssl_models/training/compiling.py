"""What is compiled, and how. The accelerate config decides."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any, Protocol, Self, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass

from ssl_models.core import distributed
from ssl_models.core.errors import UserError
from ssl_models.nn.blocks import compile_apart, repeated_blocks
from ssl_models.training.installation import require_compiler

log = logging.getLogger(__name__)

_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_MOST_FORMS_OF_A_BLOCK = 256
_SECONDS_BETWEEN_REPORTS = 15


class _Views(Protocol):
    def compile_rendering(self, **options: Any) -> None: ...

    def to(self, device: torch.device, /) -> Self: ...


V = TypeVar("V", bound=_Views)


def is_compiled(accelerator: Accelerator) -> bool:
    return bool(accelerator.state.dynamo_plugin.backend != DynamoBackend.NO)


class _ChainCollectives(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        distributed.chain_collectives(graph)

    def uuid(self) -> str:
        """Part of the cache's key, which would not notice a change in the collectives' backward pass either."""
        return inspect.getsource(distributed)


def configure_compiler() -> None:
    # Splitting the graph at DDP's buckets would cut through the cross-process BatchNorm's backward.
    torch._dynamo.config.optimize_ddp = False
    inductor_config.post_grad_custom_post_pass = _ChainCollectives()
    # Otherwise our BatchNorm keeps the traced backward pass out of the cache, and each resume derives it again.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    # A graph whose sizes vary would be recorded anew for each. Partitioning would also take loop indices for such
    # sizes, and so leave nearly every kernel outside the CUDA graphs.
    inductor_config.triton.cudagraph_skip_dynamic_graphs = True
    inductor_config.graph_partition = False


def _options(accelerator: Accelerator, cuda_graphs: bool = False) -> dict[str, Any]:
    """A CUDA graph overwrites its outputs when it runs again, so only a step's one pass through the model takes one."""
    configure_compiler()
    if accelerator.state.dynamo_plugin.backend == DynamoBackend.INDUCTOR:
        require_compiler(accelerator.device)
    options = accelerator.state.dynamo_plugin.to_kwargs()
    if not cuda_graphs and options.get("mode") in _WITHOUT_CUDA_GRAPHS:
        options["mode"] = _WITHOUT_CUDA_GRAPHS[options["mode"]]
    return options


def compiled_if_wanted(work: Callable[..., Any], accelerator: Accelerator) -> Callable[..., Any]:
    return torch.compile(work, **_options(accelerator)) if is_compiled(accelerator) else work


def prepare_views(views: V, accelerator: Accelerator) -> V:
    """On the device, and compiled if the model is. They stay outside autocast, which has too few digits for pixels."""
    if is_compiled(accelerator):
        views.compile_rendering(**_options(accelerator))
    return views.to(accelerator.device)


def prepare_model(model: nn.Module, accelerator: Accelerator, accumulation_steps: int, recomputes: bool) -> Any:
    """As Accelerate's. Its regional compilation finds no ResNet's blocks, so ours takes its place."""
    plugin = accelerator.state.dynamo_plugin
    if not is_compiled(accelerator):
        return accelerator.prepare_model(model)
    if plugin.use_regional_compilation and recomputes:
        # A block's own graph would need its running statistics as they were, after a later pass has changed them.
        log.info("With --activation-checkpointing the model is compiled whole, and not by regions.")
    elif plugin.use_regional_compilation:
        if plugin.fullgraph:
            raise UserError("The accelerate config asks for one full graph and for regional compilation. Keep one.")
        torch._dynamo.config.recompile_limit = _MOST_FORMS_OF_A_BLOCK
        for block in repeated_blocks(model):
            compile_apart(block)
    one_pass = accumulation_steps == accelerator.num_processes == 1
    if plugin.mode in _WITHOUT_CUDA_GRAPHS and not one_pass:
        log.info("CUDA graphs are not used, as they need one process and no gradient accumulation.")
    mode = _options(accelerator, cuda_graphs=one_pass).get("mode", plugin.mode)
    accelerator.state.dynamo_plugin = replace(plugin, mode=mode, use_regional_compilation=False)
    try:
        return accelerator.prepare_model(model)
    finally:
        accelerator.state.dynamo_plugin = plugin


@contextmanager
def showing_compilation(show: Callable[[str], None]) -> Iterator[None]:
    """Around a process's first step."""
    began, ended = perf_counter(), threading.Event()

    def report() -> None:
        while not ended.wait(_SECONDS_BETWEEN_REPORTS):
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            show(f"compiling for {perf_counter() - began:.0f} s, {graphs} graph(s) so far")

    show("compiling")
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
