"""Builds cuda_stub.c, once, for the torch that is installed."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution, requires, version
from pathlib import Path

_SOURCE = Path(__file__).with_name("cuda_stub.c")
_CALLERS = {"torch": ("lib/lib*cuda.so", "lib/libtorch_python.so", "lib/*nvrtc.so"), "torchvision": ("image*.so",)}


def why_unsupported() -> str | None:
    """The stub stands in for one version of the CUDA runtime, and replaces private parts of one version of torch."""
    if sys.platform != "linux" or not (shutil.which("gcc") and shutil.which("nm")):
        return "the stub GPU needs Linux, gcc and nm"
    if not version("torch").startswith("2.14.") or not any("cu13" in name for name in requires("torch")):
        return f"the stub GPU needs torch 2.14 for CUDA 13, and this is another build, {version('torch')}"
    return None


def built_library() -> Path:
    """Its folder also takes the compilers' caches, which must never mix with those of a real GPU."""
    inputs = [_SOURCE.read_text(), Path(__file__).read_text(), *map(version, ("torch", "torchvision", "triton"))]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stub_gpu"
    library = cache / hashlib.sha256("".join(inputs).encode()).hexdigest()[:12] / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        nvidia = _folder_of("triton") / "backends" / "nvidia"  # Triton's wheel has a whole set of CUDA headers.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            rest, built = Path(scratch, "rest.c"), Path(scratch, library.name)
            rest.write_text("".join(f"__attribute__((weak)) int {x}(void) {{ return 0; }}\n" for x in _calls(nvidia)))
            flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{nvidia / 'include'}"]
            subprocess.run(["gcc", *flags, str(_SOURCE), str(rest), "-ldl", "-o", str(built)], check=True)
            built.replace(library)  # In one move, as parallel tests may all be building.
    return library


def _folder_of(package: str) -> Path:
    return Path(str(distribution(package).locate_file(package)))


def _calls(nvidia: Path) -> list[str]:
    """The CUDA functions that torch, torchvision and Triton call. The real runtime still words the errors."""
    files = [file for package, names in _CALLERS.items() for name in names for file in _folder_of(package).glob(name)]
    text = subprocess.check_output(["nm", "-D", "--undefined-only", *files], text=True)
    names = re.findall(r"\b(?:cuda|cu|nvjpeg)[A-Z]\w+", f"cuInit {text} {(nvidia / 'driver.c').read_text()}")
    return sorted({name for name in names if not name.startswith(("cudaGetError", "cuFile"))})
