"""From a Catalog to batches: samples, augmentation, tiles, the sampler and the DataModule."""
