"""Helpers, fixtures and stand-ins that the tests share."""
