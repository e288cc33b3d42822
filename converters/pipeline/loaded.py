"""A bundle that stays loaded on its engine, for calls that depend on each other."""

from collections.abc import Mapping
from contextlib import ExitStack

from converters.engines.bundle import Bundle, Session
from converters.ir import Array


class LoadedBundle:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._stack = bundle, ExitStack()
        self._session: Session | None = None

    @property
    def entries(self) -> list[str]:
        return list(self._bundle.manifest.entries)

    def run(self, inputs: Mapping[str, Array], entry: str | None = None) -> dict[str, Array]:
        """Makes one call, on the state that the calls so far have left. It raises as `converters.run` does."""
        entry = self._bundle.entry_named(entry)
        if not self._bundle.manifest.takes_calls:
            return self._bundle.run(inputs)
        self._session = self._session or self._stack.enter_context(self._bundle.session(checks_calls=True))
        return self._session(entry, inputs)

    def reset(self) -> None:
        """Unloads the artifact, so that the next call starts from the initial state."""
        self._session = None
        self._stack.close()
