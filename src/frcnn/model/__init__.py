"""The detector, in plain PyTorch: no Lightning and no config objects."""
