"""Verilog bundles, synthesis reports and the board kit."""

from pathlib import Path

OUTPUTS_SCRIPT = Path(__file__).with_name("outputs.sh")
"""With it a generated Makefile, too, replaces only what it wrote."""
