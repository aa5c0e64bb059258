"""Run each as `python benchmarks/NAME.py`. docs/performance.md has the results."""
