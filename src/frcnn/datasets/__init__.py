"""From a folder to a Catalog: layouts, label formats, image files, checks and the hold-out."""
