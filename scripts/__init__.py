"""The `simlens` command."""
