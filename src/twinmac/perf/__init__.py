"""What a program costs: unit costs, the cycle model, the roofline, timelines and plots."""
