"""How to install what an optional feature needs.

The name `tilewright` is not ours in the package index, so a message names the packages, and never the extra.
"""

import shlex

REQUIREMENTS = {  # as in pyproject.toml
    "cluster": ("cryptography>=42", "distributed>=2025.4"),
    "cuda": ("cuda-bindings>=12.8", "nvidia-cuda-nvrtc>=13"),
    "export": ("ziglang>=0.14",),
    "hub": ("huggingface-hub>=0.24",),
    "metal": ("pyobjc-framework-Metal>=10",),
    "opencl": ("pyopencl>=2024.3",),
    "peers": ("onnxruntime>=1.20", "openvino>=2025.1", "threadpoolctl>=3"),
}


def install_command(extra: str) -> str:
    return shlex.join(["pip", "install", *REQUIREMENTS[extra]])
