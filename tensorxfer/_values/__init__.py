"""The Python half of flattening and rebuilding values: array libraries and containers."""
