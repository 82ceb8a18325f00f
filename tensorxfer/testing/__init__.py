"""The conformance suite, for our backends and other people's."""

from tensorxfer.testing._conformance import BackendConformance

__all__ = ["BackendConformance"]
