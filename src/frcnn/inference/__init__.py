"""Using a trained model: the Python API, tiling, drawing and export."""
