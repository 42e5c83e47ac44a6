"""Each setting of `accelerate launch` and of its config is either honoured or refused. This module says which."""

from collections.abc import Mapping
from typing import Any

HONOURED = {
    # The launcher acts on these itself.
    "help", "quiet", "config_file", "module", "no_python", "training_script", "training_script_args", "multi_gpu",
    "gpu_ids", "machine_rank", "main_process_ip", "main_process_port", "same_network", "rdzv_backend", "rdzv_conf",
    # `hardware` and `launcher` follow these, or refuse a value that the machine or the launcher cannot give.
    "cpu", "use_cpu", "mixed_precision", "num_processes", "num_machines", "num_cpu_threads_per_process", "debug",
    "enable_cpu_affinity", "gradient_accumulation_steps", "gradient_clipping",
    "dynamo_backend", "dynamo_mode", "dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation",
}  # fmt: skip

NEED_SEVERAL_PROCESSES = {"max_restarts", "monitor_interval", "tee", "log_dir", "role"}
"""The launcher passes these to torchrun, and drops them when it starts one process itself."""

_HONOURED_VALUES = {
    "compute_environment": ("LOCAL_MACHINE",),
    "distributed_type": ("NO", "MULTI_CPU", "MULTI_GPU"),
    "main_training_function": ("MAIN",),
}
_OFF = ("", "0", "NO", "NONE", "FALSE", "[]", "{}")
"""How `accelerate config` writes a setting that is not used."""


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's settings under the names of their flags. Only those of the compiler leave their section."""
    settings = {name: value for name, value in config.items() if name != "dynamo_config"}
    for name, value in (config.get("dynamo_config") or {}).items():
        settings[name if name.startswith("dynamo_") else f"dynamo_{name}"] = value
    return settings


def is_on(value: Any) -> bool:
    """Return whether a setting's value asks for anything."""
    return str(value).upper() not in _OFF


def refused_among(settings: Mapping[str, Any], is_under_torchrun: bool) -> list[str]:
    """Return the settings that would have no effect, as a message names them. A setting that is unknown is one."""
    refused = []
    for name, value in settings.items():
        if not is_on(value) or name in HONOURED or (name in NEED_SEVERAL_PROCESSES and is_under_torchrun):
            continue
        if name not in _HONOURED_VALUES:
            refused.append(name)
        elif str(value).upper() not in _HONOURED_VALUES[name]:
            refused.append(str(value))
    if not is_on(settings.get("dynamo_backend")) and "dynamo_backend" not in refused:
        options = ("dynamo_mode", "dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation")
        refused += [
            f"{name} without a dynamo_backend"
            for name in options
            if is_on(settings.get(name)) and settings[name] != "default"
        ]
    return refused
