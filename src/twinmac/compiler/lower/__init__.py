"""From the graph to instructions. A kind of block has its module here under its own name."""
