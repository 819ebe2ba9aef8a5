"""From images to features, and tables of features."""
