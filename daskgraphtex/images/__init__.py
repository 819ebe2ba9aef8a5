"""Images: opening a file or an array as an `Image`, and reading it as a `Picture`."""
