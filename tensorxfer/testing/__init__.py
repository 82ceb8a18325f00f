"""The conformance suite, for built-in and third-party backends."""

from tensorxfer.testing._conformance import BackendConformance

__all__ = ["BackendConformance"]
