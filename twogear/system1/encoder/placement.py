"""Putting an encoder on the device and back end that were asked for, or saying why that cannot be done."""

import ctypes
import sys
from importlib.util import find_spec

from twogear.engine.errors import ConfigError
from twogear.system1.encoder.interface import Backend, Unusable
from twogear.system1.encoder.model import Encoder
from twogear.system1.encoder.network import Network


def why_no_gpu() -> str | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    count = ctypes.c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"the NVIDIA driver offers no GPU (CUDA error {code})"
    return None if count.value else "the NVIDIA driver offers no GPU"


_NAMES = {"onnx": "ONNX Runtime", "torch": "torch"}
_GPU_REMEDIES = {
    "onnx": "the extra `gpu`",
    "torch": "a CUDA build of torch 2.11 or newer",
}
_PROBES = (
    "Where is my order?",
    "I was charged twice for the same purchase, and would like one of the payments back.",
    "My card has not arrived, although I ordered it two weeks ago. Could you check its address? " * 8,
)
# The int8 graph also rounds its activations, which the other back ends do not.
_SAME_COSINE = {"int8": 0.95, "fp32": 0.995}


def place(encoder: Encoder, device: str, backend: str) -> tuple[Encoder, str]:
    """The encoder, warm, and a sentence on where it runs. Only `auto` ever settles for the CPU."""
    full_precision, backend = backend != "onnx", backend.removesuffix("-fp32")
    if backend == "torch" and not find_spec("torch"):
        raise ConfigError(
            "torch is not installed. In a clone of Twogear, run `pip install '.[train]'`, or use `--backend onnx`."
        )
    why = ""
    if device != "cpu":
        try:
            placed = _on_gpu(encoder, backend)
            return placed, f"{_whereabouts(placed)}."
        except Unusable as error:
            if device == "cuda":
                raise ConfigError(
                    f"System 1 cannot run on CUDA with {_NAMES[backend]}: {error}. It needs an NVIDIA GPU with "
                    f"its driver, {_GPU_REMEDIES[backend]}, and a BERT or ModernBERT encoder. Provide them, "
                    "or use `--device cpu --backend onnx`."
                ) from None
            why = f", since {error}"
    if full_precision:
        try:
            encoder = _moved(encoder, backend, "cpu", "fp32")
        except Unusable as error:
            raise ConfigError(
                f"System 1 cannot run in fp32 with {_NAMES[backend]}: {error}. Use `--backend onnx`."
            ) from None
    return encoder, f"{_whereabouts(encoder)}{why}."


def as_calibrated(encoder: Encoder, identity: str, *, or_nearest: bool) -> Encoder:
    """The encoder as a stored model knew it. `or_nearest` accepts another back end where that one is missing."""
    if identity == encoder.identity:
        return encoder
    backend, device, _ = identity.partition(":")[2].split("-")
    backend = backend if backend in _NAMES else "onnx"  # Release 0.1 also ran that graph on TensorRT.
    if (backend, device) == ("onnx", "cpu"):
        return in_full_precision(encoder)
    try:
        return place(encoder, device, backend)[0]
    except ConfigError as error:
        if not or_nearest:
            raise ConfigError(f"It was calibrated with {_NAMES[backend]} on {device}. {error}") from None
    return in_full_precision(encoder)


def in_full_precision(encoder: Encoder) -> Encoder:
    """On the CPU, what the torch and GPU back ends compute up to rounding. It needs neither torch nor a GPU."""
    try:
        return _moved(encoder, "onnx", "cpu", "fp32")
    except Unusable as error:
        raise ConfigError(f"The encoder cannot run in fp32: {error}. Choose another encoder.") from None


def backend_for(network: Network, backend: str, device: str, precision: str) -> Backend:
    if backend != "torch":
        from twogear.system1.encoder.onnx_cuda import OnnxOnCuda

        return OnnxOnCuda(network, device, precision)
    from twogear.system1.encoder.torch_packed import TorchOnCpu, TorchOnCuda

    return TorchOnCuda(network) if device == "cuda" else TorchOnCpu(network)


def _on_gpu(encoder: Encoder, backend: str) -> Encoder:
    if why := why_no_gpu():
        raise Unusable(why)
    return _moved(encoder, backend, "cuda", "fp16")


def _moved(encoder: Encoder, backend: str, device: str, precision: str) -> Encoder:
    from twogear.system1.encoder.weights import NOT_KNOWN, read_network

    network = read_network(encoder.graph.read_bytes(), encoder.depth)
    try:
        moved = encoder.on(backend_for(network, backend, device, precision))
        cosine = float((moved.layers(_PROBES) * encoder.layers(_PROBES)).sum(axis=2).min())
    except Unusable:
        raise
    except Exception as error:  # The libraries' errors share no narrower base.
        raise Unusable(f"it failed to start ({' '.join(str(error).split())[:300]})") from None
    if not cosine >= _SAME_COSINE[encoder.precision]:
        raise Unusable(f"its vectors are not the encoder's own (cosine {cosine:.3f}), as when {NOT_KNOWN}")
    return moved


def _whereabouts(encoder: Encoder) -> str:
    where = "the GPU" if encoder.device == "cuda" else "the CPU"
    return f"Its encoder runs on {where}, in {encoder.precision} with {_NAMES[encoder.backend]}"
