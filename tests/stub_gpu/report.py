"""Words a step's counts, and models its time on an H100.

The device's constants are fitted to a plain PyTorch prototype of CLoVE on an H100. For a prototype of Barlow Twins the
model is then off by -0.1% eager and -4.3% compiled, which is a weak check, since both are ResNet-50. The host's time
for a launch comes from the authors' PGT, includes its syncs, and so is probably too high.
"""

from typing import Any

_LIBRARY_TFLOP_A_SECOND = 374
_TRITON_GB_A_SECOND = 2700
_EAGER_GB_A_SECOND = 2030
_DEVICE_MS_A_LAUNCH = 0.0019
_HOST_MS_A_LAUNCH = 0.04


def modelled_ms(counts: dict[str, Any]) -> dict[str, float]:
    """The host runs ahead of the device, so the slower of the two sets the step. Syncs are not priced."""
    triton_gb = sum(x["gb"] for x in counts["other_kernels"] if x["name"].startswith("triton"))
    library = 1000 * counts["tflop"] / _LIBRARY_TFLOP_A_SECOND
    other = 1000 * (triton_gb / _TRITON_GB_A_SECOND + (counts["other_gb"] - triton_gb) / _EAGER_GB_A_SECOND)
    gaps = (counts["launches"] + counts["launches_in_graphs"]) * _DEVICE_MS_A_LAUNCH
    host = (counts["launches"] + counts["graph_replays"]) * _HOST_MS_A_LAUNCH
    return {"step": max(library + other + gaps, host), "library": library, "other": other, "gaps": gaps, "host": host}


def describe(counts: dict[str, Any]) -> str:
    ms = modelled_ms(counts)
    lines = [
        f"Step {counts['step']} on the stub GPU",
        f"  launches outside CUDA graphs: {counts['launches']:,}",
        f"  graph replays: {counts['graph_replays']}, holding {counts['launches_in_graphs']:,} launches",
        f"  host syncs: {sum(counts['syncs'].values())}",
        *(f"    {count} x {line}" for line, count in counts["syncs"].items()),
        f"  library ops: {counts['tflop']:.2f} TFLOP, {counts['library_gb']:.1f} GB",
        f"  everything else: {counts['other_gb']:.1f} GB, of which the largest:",
        *(f"    {x['gb']:6.2f} GB {x['launches']:4} x {x['name']}" for x in counts["other_kernels"][:10]),
        f"  peak memory: {counts['peak_gib']:.1f} GiB, with {counts['reserved_gib']:.1f} reserved",
        f"  recompiles in each step: {counts['recompiles_by_step']}",
        f"  MODELLED, not measured, for an H100 in half precision: {ms['step']:.0f} ms, "
        f"{'host' if ms['host'] == ms['step'] else 'device'}-bound",
        f"    device: library {ms['library']:.1f} + other {ms['other']:.1f} + launches {ms['gaps']:.1f}; "
        f"host: {ms['host']:.1f}",
    ]
    return "\n".join(lines)
