"""One module for each method. `base` has their interface and their registry."""
