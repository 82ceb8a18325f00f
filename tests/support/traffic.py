"""The helpers that benchmarks/ imports from the tests."""

from tests.support.processes import eventually, resident_bytes

__all__ = ["eventually", "resident_bytes"]
