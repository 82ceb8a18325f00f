"""The tests, in a folder for each subject. tests/support has their helpers."""
