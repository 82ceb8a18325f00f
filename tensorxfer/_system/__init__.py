"""Inspects the machine and the process: settings, limits, logging and transport libraries."""
