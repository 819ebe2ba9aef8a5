"""The first module that the fork server imports."""

from importlib import import_module

from .worker import reduce_garbage_collection

reduce_garbage_collection()
import_module("distributed")
