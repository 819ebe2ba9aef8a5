"""Discovery of a collection: file listings, layouts, manifests, masks and tiles."""
