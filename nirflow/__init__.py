"""nirflow takes NIR graphs and spike recordings to Zarr and back.

The public names are listed in `__init__.pyi`. They load on first use, so that importing this package costs nothing.
"""

import importlib
from typing import Any

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return importlib.import_module("importlib.metadata").version("nirflow") if name == "__version__" else _load(name)
