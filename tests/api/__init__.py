"""The public API between real processes: messages, publications, transfers and settings."""
