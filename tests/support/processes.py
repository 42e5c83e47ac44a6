"""Starting scripts: through `accelerate launch`, or forked from a server that has imported torch already."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROBE = Path(__file__).with_name("probe.py")
TIMEOUT = 900
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
PRELOADED = [
    "torch._dynamo",
    "torch.utils.tensorboard",
    "timm",
    "tyro",
    "ssl_models.training.run",
    "torch._inductor.compile_fx",
    "sklearn.datasets",
    "sklearn.linear_model",
    "matplotlib.figure",
    "matplotlib.backends.backend_svg",
    "ssl_models.pretraining.monitor",
    "ssl_models.methods.distill.monitor",
    "ssl_models.evaluation.protocols.supervised",
    "ssl_models.methods.classifier.monitor",
    "ssl_models.methods.multitask.build",
    "ssl_models.methods.tca.build",
]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


@dataclass
class Result:
    status: int
    output: str

    def succeeded(self):
        """It ran to its end. A tiny run's verdict is chance, so its status may be 3; `ended_as` tests that."""
        output, failed_verdict, afterwards = self.output.partition("Error: The run ended with the verdict")
        if not failed_verdict:
            assert self.status == 0, self.output
        else:  # A launcher reports the script's status 3 with a traceback of its own, and exits with 1.
            is_launched = "accelerate/commands/launch.py" in afterwards
            assert self.status == (1 if is_launched else 3), self.output
        # A launcher logs one of its own, harmlessly, when the first machine's launcher happens to leave before it.
        ours = [line for line in output.splitlines() if "torch/distributed/elastic" not in line]
        assert not any("Traceback" in line for line in ours), self.output
        return self

    def ended_as(self, verdict, *words):
        """A run whose verdict is worse or collapsed."""
        assert self.status == 3, self.output
        assert "Traceback" not in self.output, self.output
        assert all(text in self.output for text in (f"Verdict: {verdict}", *words)), self.output
        return self

    def refused(self, *words):
        """A user's mistake: a failing status, and a message without a traceback."""
        assert self.status == 1, self.output
        assert "Traceback" not in self.output, self.output
        message = self.output.rpartition("Error: ")[2]
        assert all(str(word) in message for word in words), self.output
        return self


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def redirect(environment, output):
    """In a forked process, which then behaves as if it had been started with this environment and output."""
    import torch

    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if value is not None})
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)  # torch was imported before OMP_NUM_THREADS was set.


def _become_script(arguments, environment, output):
    redirect(environment, output)
    run_probed(arguments)


def run_probed(arguments):
    from support import probe

    sys.argv = [str(PROBE), *arguments]
    probe.main()


class Forked:
    """A script in `processes` connected processes. Nothing ends the others when one fails."""

    def __init__(self, script, flags, processes=1, environment=None, **probe):
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        shared = {**os.environ, **ENVIRONMENT, "ACCELERATE_MIXED_PRECISION": "no"}
        shared |= {"ACCELERATE_USE_CPU": "true", "PROBE": json.dumps(probe, default=str), **(environment or {})}
        if processes > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
        arguments = [str(ROOT / "scripts" / f"{script}.py"), *map(str, flags)]
        self.processes = []
        for rank in range(processes):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if processes > 1 else {}
            self.processes.append(
                _context.Process(target=_become_script, args=(arguments, shared | own, self.output.name))
            )
            self.processes[-1].start()

    def wait(self):
        with self.output:
            try:
                wait_until(lambda: not any(process.is_alive() for process in self.processes), TIMEOUT)
            finally:
                for process in self.processes:
                    process.kill()
            statuses = [process.exitcode for process in self.processes]
            return Result(next((status for status in statuses if status), 0), Path(self.output.name).read_text())


class Launched:
    """`accelerate launch`, in a session of its own. `config` names a file of accelerate_configs/."""

    def __init__(self, script, flags, config=None, launcher_flags=(), environment=None, **probe):
        command = [sys.executable, "-m", "accelerate.commands.launch", *map(str, launcher_flags)]
        if config is not None:
            command += ["--config_file", str(ROOT / "accelerate_configs" / f"{config}.yaml")]
            if "--main_process_port" not in launcher_flags:
                command += ["--main_process_port", str(free_port())]
        command += [*[str(PROBE)] * bool(probe), str(ROOT / "scripts" / f"{script}.py"), *map(str, flags)]
        self.output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        variables = {**os.environ, **ENVIRONMENT, "PROBE": json.dumps(probe, default=str), **(environment or {})}
        self.launcher = subprocess.Popen(
            command,
            env={name: value for name, value in variables.items() if value is not None},
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def wait(self):
        try:
            status = self.launcher.wait(TIMEOUT)
        finally:
            self.launcher.kill()
        return Result(status, Path(self.output.name).read_text())


def _join_and_call(function, arguments, rank, processes, port):
    import torch

    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=processes)
    function(rank, processes, *arguments)
    torch.distributed.destroy_process_group()


def in_processes(processes, function, *arguments):
    """Call `function(rank, processes, *arguments)` in connected processes; it must raise in none."""
    if processes == 1:
        return function(0, 1, *arguments)
    port = free_port()
    started = [
        _context.Process(target=_join_and_call, args=(function, arguments, rank, processes, port))
        for rank in range(processes)
    ]
    for process in started:
        process.start()
    try:
        wait_until(lambda: not any(process.is_alive() for process in started))
    finally:
        for process in started:
            process.kill()
    assert [process.exitcode for process in started] == [0] * processes


def _call(function, arguments, environment, output):
    redirect(environment, output)
    function(*arguments)


def call_apart(function, *arguments):
    """In a process of its own, which is set up as a `Forked` script's is."""
    environment = {**os.environ, **ENVIRONMENT, "ACCELERATE_MIXED_PRECISION": "no", "ACCELERATE_USE_CPU": "true"}
    with tempfile.NamedTemporaryFile() as output:
        process = _context.Process(target=_call, args=(function, arguments, environment, output.name))
        process.start()
        process.join(TIMEOUT)
        process.kill()
        return Result(process.exitcode, Path(output.name).read_text())


def run(script, flags, **options):
    """Run a script to its end, with the flags of one string."""
    return Forked(script, flags.split(), **options).wait()


def run_python(program, folder=None, environment=None):
    """In a fresh interpreter. Returns what it printed."""
    variables = {**os.environ, **ENVIRONMENT, **(environment or {})}
    ran = subprocess.run([sys.executable, "-c", program], cwd=folder, env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, f"{program}\n{ran.stderr}"
    return ran.stdout
