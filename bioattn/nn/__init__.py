"""Attention modules in plain torch. Nothing here imports the rest of bioattn.

Names are imported lazily, so that `MODULES` can be read without importing torch.

Weights fitted for a user's module are saved under a hash of each submodule's class name, attributes
and `forward` bytecode. Editing a `forward` here, even its docstring or a helper's name, changes that hash.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
