"""Exports an `AnomalyModel` as one ONNX file."""
