"""Finding a dataset's parts in a folder: which files are labels, of which split, and which image each one means."""
