"""Benchmarks, tuning and stress tools. Run them from the checkout: `python -m tools.<name>`."""
