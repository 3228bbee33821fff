"""Derivatives of torch functions and modules, with the interface of MindSpore."""
