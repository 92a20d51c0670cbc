"""Speed and accuracy measurements. Run one at a time, as `python -m benchmarks.NAME --help` describes."""
