"""The encoder, and what it runs on: ONNX Runtime or torch, on a CPU or a GPU."""
