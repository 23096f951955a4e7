"""Finds the memory behind the tensors and modules of PyTorch, NumPy and DLPack."""
