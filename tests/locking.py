"""Simulate Windows' file locks on any system."""

import os


def lock_file(monkeypatch, path):
    """Make replacing or deleting `path` raise PermissionError, as it does on Windows while Excel holds it open."""

    def wrap_operation(operation):
        def call_unless_locked(*paths, **options):
            if os.fspath(paths[-1]) == os.fspath(path):
                raise PermissionError(13, "The file is being used by another process", os.fspath(path))
            return operation(*paths, **options)

        return call_unless_locked

    for name in ("replace", "remove", "unlink"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
