"""Exported models: loading, image decoding, prediction, ONNX export and continued training."""
