"""What users touch of the lens modeller: its results, their files and figures, and the `model` command."""
