"""Asking the NVIDIA driver for a GPU. ONNX Runtime lists CUDA as available even where there is none."""

import ctypes
import sys


def why_no_gpu() -> str | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    count = ctypes.c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"the NVIDIA driver offers no GPU (CUDA error {code})"
    return None if count.value else "the NVIDIA driver offers no GPU"
