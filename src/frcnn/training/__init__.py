"""Training on Lightning: the module, optimiser, devices, run folders, checkpoints and progress."""
