"""Backends for tests. They are installed in any process that has `SITE` on its path."""

from pathlib import Path

SITE = str(Path(__file__).parent)
