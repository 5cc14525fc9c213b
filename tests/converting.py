"""A conversion without the check at its end, which would add time to every test."""

from twinmac.quantize import Recipe
from twinmac.quantize import convert as conversion
from twinmac.runtime.writing import open_writer


def convert(checkpoint, output, calibration=None, **recipe):
    conversion.convert(checkpoint, output, Recipe(calibration=calibration, **recipe), open_writer)
