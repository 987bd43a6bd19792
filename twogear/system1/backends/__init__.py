"""What an encoder runs on: ONNX Runtime, TensorRT or torch, on a CPU or a GPU."""
