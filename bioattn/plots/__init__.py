"""Plot functions, without pyplot or changes to rcParams. Those with `ax` return axes, others a figure."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
