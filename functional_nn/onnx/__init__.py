"""Translates traced functions into ONNX, for `training.export`. It needs the onnx extra."""
