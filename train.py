"""`python train.py KEY=VALUE...` is `frcnn train KEY=VALUE...`."""

import sys

try:
    from frcnn.cli import main
except ModuleNotFoundError as missing:
    print(
        f"error: {sys.executable} has no module '{missing.name}'.\n"
        "Run `make install`, then `source .venv/bin/activate`.",
        file=sys.stderr,
    )
    sys.exit(2)

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
