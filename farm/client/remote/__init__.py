"""The back end that has only an address and a token, and goes through `farm serve`."""

from farm.client.remote.calls import RemoteBackend

__all__ = ["RemoteBackend"]
