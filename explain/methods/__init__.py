"""The explainers. Importing a method's module registers it."""
