"""The kinds of block that a layer is made of: a module for each, found by being here."""

import importlib
import pkgutil

from twinmac.models.blocks.block import Block


def block_kinds() -> dict[str, type[Block]]:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return {kind.kind: kind for kind in Block.__subclasses__()}
