"""Image and pixel models, their training, and the model file."""
