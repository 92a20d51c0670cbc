"""One short file per command: config in, parts wired together. Only this layer knows Hydra."""
