"""`detect` for files: heat maps, their defect regions, and their agreement with a truth."""
