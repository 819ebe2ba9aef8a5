"""Running tasks in process or on a Dask cluster."""
