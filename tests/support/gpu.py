"""Running on a GPU: the machine's own, or the stub.

The stub must be loaded before torch, and a process has only one fork server. So a helper process keeps a second one.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from stub_gpu import run

from support.processes import ENVIRONMENT, PRELOADED, ROOT, TIMEOUT, Launched, Result, redirect, run_probed


def has_gpu():
    import torch

    return torch.cuda.is_available()


@cache
def _helper():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _fork(*arguments):
    # Asking the runtime for its devices, as some imports do, would bar every forked process from CUDA.
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), PYTORCH_NVML_BASED_CUDA_CHECK="1", **ENVIRONMENT)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stub_gpu.runtime", *PRELOADED])
    process = context.Process(target=_work_on_stub, args=arguments)
    process.start()
    process.join(TIMEOUT)
    process.kill()
    return process.exitcode


def _work_on_stub(name, arguments, stub, environment, output):
    redirect(environment, output)
    run.run_on_stub(run.parse(stub.split()), lambda: resolve_name(name)(**arguments))


def call_on_stub(function, stub="", environment=None, **arguments):
    """`function(**arguments)` in a process of its own. `stub` holds options of stub_gpu/run.py."""
    name, variables = f"{function.__module__}:{function.__name__}", os.environ | ENVIRONMENT | (environment or {})
    with tempfile.NamedTemporaryFile() as output:
        status = _helper().submit(_fork, name, arguments, stub, variables, output.name).result()
        return Result(status, Path(output.name).read_text())


def on_stub(script, flags, stub="", environment=None, **probe):
    arguments = [str(ROOT / "scripts" / f"{script}.py"), *map(str, flags)]
    variables = {"PROBE": json.dumps(probe, default=str), **(environment or {})}
    return call_on_stub(run_probed, stub, variables, arguments=arguments)


def on_gpu(script, flags, precision=None, **probe):
    """Uncompiled, on the machine's GPU or else on the stub."""
    environment = {"ACCELERATE_MIXED_PRECISION": precision} if precision else {}
    if not has_gpu():
        return on_stub(script, flags, environment=environment, uses_gpu=True, **probe)
    options = {"environment": {"CUDA_VISIBLE_DEVICES": "0"}, "uses_gpu": True, **probe}
    return Launched(script, flags, launcher_flags=["--mixed_precision", precision] * bool(precision), **options).wait()
