"""The benchmarks. Importing a benchmark's module registers it."""
