"""Where the tests find files."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
CORPORA = Path(os.environ.get("TFKILN_CORPORA") or ROOT / "build" / "corpora")
"""Other people's models and pass tests. They are not part of the project: a test that reads them skips without them."""
