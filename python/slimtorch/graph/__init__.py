"""One analysis of a model: its layers in order, its tied channels, their cost, and resizing."""
