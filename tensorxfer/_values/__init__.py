"""Helps the core to flatten and rebuild values: array libraries, containers and selections."""
