"""The machine and the process: settings, limits, the log, and the transports' libraries."""
