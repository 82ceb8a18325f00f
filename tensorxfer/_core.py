"""Stands in for the native extension, which Python imports instead once it has been built.

This file also shows `_core` to import-linter, which finds only .py files.
"""

raise ImportError(
    "tensorxfer's native extension is not built for this Python. Install the package with pip, "
    "and do not run from a source tree that has not been built."
)
