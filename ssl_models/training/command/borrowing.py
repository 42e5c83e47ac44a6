"""Running a script inside someone else's process, which gets back all that the script changes."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from ssl_models.core.console import showing_messages
from ssl_models.core.signals import stop_request
from ssl_models.training.machine.compile_cache import compile_cache
from ssl_models.training.machine.cores import return_freed_memory
from ssl_models.training.machine.launcher import chosen_in_python

_TORCH_SETTINGS = (
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.cudnn.allow_tf32",  # The older spelling. It is put back first, since it also sets the newer ones.
    "backends.cudnn.benchmark",
    "_dynamo.config.optimize_ddp",
    "_inductor.config.graph_partition",
    "_inductor.config.post_grad_custom_post_pass",
    "_inductor.config.triton.cudagraph_skip_dynamic_graphs",
)
_SILENCED_LOGGERS = ("accelerate", "datasets", "tensorboard", "torch.utils.cpp_extension")


@contextmanager
def borrowing_the_process(variables: Mapping[str, str]) -> Iterator[None]:
    """Undo, after the block, all that a script changes in its process.

    Inside the block, `variables` lie over the environment, as a launcher's would.
    """
    with ExitStack() as undo:
        undo.callback(_restore, os.environ, dict(os.environ))
        undo.enter_context(chosen_in_python(variables))
        undo.callback(setattr, sys, "argv", sys.argv)
        for state in (AcceleratorState, GradientState, PartialState):  # Accelerate allows a process one precision.
            undo.callback(_restore, state._shared_state, dict(state._shared_state))
            state._shared_state.clear()
        for logger in map(logging.getLogger, _SILENCED_LOGGERS):
            undo.callback(logger.setLevel, logger.level)
        _keep_torch_settings(undo)
        if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO") != "NO":
            undo.callback(torch.compiler.reset)  # Otherwise repeated calls would use up the recompile limit.
        undo.callback(return_freed_memory)
        undo.callback(compile_cache.close)
        for context in (warnings.catch_warnings(), torch.enable_grad(), showing_messages(), stop_request.listening()):
            undo.enter_context(context)
        yield


def _keep_torch_settings(undo: ExitStack) -> None:
    """Have `undo` restore torch's global settings and random generators."""
    for name in _TORCH_SETTINGS:
        owner, _, attribute = name.rpartition(".")
        # torch refuses the older spelling to a program that uses the newer, and may drop a private name.
        with suppress(RuntimeError, AttributeError):
            undo.callback(setattr, attrgetter(owner)(torch), attribute, attrgetter(name)(torch))
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    deterministic = partial(
        torch.use_deterministic_algorithms, warn_only=torch.is_deterministic_algorithms_warn_only_enabled()
    )
    undo.callback(deterministic, torch.are_deterministic_algorithms_enabled())
    gpus_in_use = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    undo.enter_context(torch.random.fork_rng(range(gpus_in_use)))


def _restore(mapping: Any, saved: Mapping[str, Any]) -> None:
    """Give `mapping` the `saved` content again, in place."""
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    mapping.update(saved)
