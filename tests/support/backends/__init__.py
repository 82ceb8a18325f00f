"""Backends for tests. A process finds their entry points once `SITE` is on its `sys.path`."""

from pathlib import Path

SITE = str(Path(__file__).parent)
