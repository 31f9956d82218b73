"""Layer-by-layer attention experiments in visual and auditory networks.

Each name is imported when it is first used, so that the command line starts at once.
"""

import os

import lazy_loader

from bioattn._core import source_hash  # noqa: F401 (it reads the source before any of it runs)

__version__ = "0.3.0"

# On Linux, make torch allocate huge pages, which cuts page faults for large batches. It reads this once.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
