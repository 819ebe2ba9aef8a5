"""The Zarr store: its schema, reader, writer and migrations."""
