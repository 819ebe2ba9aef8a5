"""One typed function for each command, and job files."""
