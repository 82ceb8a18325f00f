"""Plug-ins for other frameworks. They use only tensorxfer's public API."""
