"""How a failure that we can explain reaches the user: a few lines on stderr and an exit status."""

import sys

from frcnn import terminal
from frcnn.addresses import masked
from frcnn.errors import RunError, UserError, explained


def report_failure(failure: UserError | RunError | OSError) -> int:
    """Print the failure and return the exit status that it calls for."""
    if isinstance(failure, OSError):
        failure = explained(failure)
    print(terminal.printable(masked(f"error: {failure}")), file=sys.stderr)
    return 2 if isinstance(failure, UserError) else 1
