"""From annotation files to batches: formats, catalog, checks, transforms, sampler and DataModule."""
