"""The failures that we explain instead of showing a traceback."""


class UserError(Exception):
    """The user's input is at fault (exit status 2). The message gives cause, place and remedy in a few lines."""


class RunError(Exception):
    """The run cannot go on, through no fault of the input (exit status 1): a full disk, a dead worker."""
