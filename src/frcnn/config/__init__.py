"""Every key, declared once; composing and checking a command's settings, without importing PyTorch."""
