"""Where things lie: the map of DDR, and the plan of L2."""
