"""Runs `tensorxfer-bench` as `python -m tensorxfer.bench`."""

import sys

from tensorxfer.bench.cli import main

sys.exit(main())
