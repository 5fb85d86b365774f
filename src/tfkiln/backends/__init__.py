"""The back ends. `table.py` lists them, and each folder's `target.py` is its way in."""
