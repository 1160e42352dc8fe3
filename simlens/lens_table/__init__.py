"""Users' tables of FITS cutouts."""

from simlens.lens_table.export import write_lens_table
from simlens.lens_table.rows import LensImage, LensRow, read_lens_table

__all__ = ["LensImage", "LensRow", "read_lens_table", "write_lens_table"]
