"""Check from a worker that it sees the same store as the client."""

from typing import NamedTuple, Self

from .reader import Store, read_header
from .storage import LeaseToken


class StoreProbe(NamedTuple):
    """The store of a `WorkerRequirements`, and for a run that writes, its lease."""

    location: str
    identity: str
    token: LeaseToken | None = None

    @classmethod
    def from_store(cls, store: Store | None, token: LeaseToken | None = None) -> Self | None:
        """Return the probe of `store`, or None if there is no store."""
        return cls(store.location, store.header.identity, token) if store else None

    def is_visible(self) -> bool:
        """Return whether this process finds that store at `location`, with `token` still valid."""
        header = read_header(self.location)
        return header is not None and header.identity == self.identity and (not self.token or self.token.is_valid())
