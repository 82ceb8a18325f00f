"""Helps the core to flatten and rebuild values: array libraries, codecs and selections."""
