"""One module per architecture, named after the `model_type` in its config. Each defines `FAMILY`, an `Architecture`."""

import importlib
import pkgutil

from coevoad.encoders.architecture import Architecture
from coevoad.errors import CoevoadError


def find_architecture(model_type: object) -> Architecture:
    supported_types = sorted(module.name for module in pkgutil.iter_modules(__path__))
    if model_type not in supported_types:
        raise CoevoadError(
            f"model_type {model_type!r} is not a supported backbone; those are: {', '.join(supported_types)}"
        )
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY
