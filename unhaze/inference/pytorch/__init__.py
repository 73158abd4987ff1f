"""The PyTorch back end: the only part of inference that imports torch."""
