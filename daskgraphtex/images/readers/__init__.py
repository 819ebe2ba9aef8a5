"""The decoders, one module for each family of formats.

A reader module defines `SIGNATURE`, a pattern for a file's first bytes, and a function that returns an `Image`.
`READERS` in `images.source` lists them.
"""
