"""Finding a dataset's parts in a folder: which files are labels, of which split, and which image each one means.

`tree` lists the files, `sources` finds the labels among them, `unlabelled` adds backgrounds, `lists` applies split
lists, and `splits` chooses what each split reads. `plan` does that for the wanted splits, and for several rounds.
`finder` turns an image's name into its file.

    site    a folder that is searched: `data.root`, or the one around a path that the user names
    source  labels that are read together: one file, a folder with a file for each image, or what a list selects
    home    the folder of the dataset that a source belongs to; a site may hold several
    role    the split that a name stands for: train, val, test or trainval. `valid2017` has the role val
"""
