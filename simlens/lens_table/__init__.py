"""Users' tables of FITS cutouts."""

from simlens.lens_table.export import write_lens_table
from simlens.lens_table.rows import LensRow, read_lens_table

__all__ = ["LensRow", "read_lens_table", "write_lens_table"]
