"""A backend wrapper that lets a test observe or break each store call."""

from syncer.stores import store


class Watched:
    def __init__(self, backend, hook):
        self._backend, self._hook = backend, hook

    def __getattr__(self, method):
        real = getattr(self._backend, method)

        def call(*args, **kwargs):
            def proceed(*changed):
                return real(*(changed or args), **kwargs)

            return self._hook(method, args, proceed)

        return call


def intercept(monkeypatch, hook):
    """`hook(method, args, proceed)` answers each call. Needs the `in_process` fixture."""
    real = store.open_backend
    monkeypatch.setattr(store, "open_backend", lambda *place: Watched(real(*place), hook))
