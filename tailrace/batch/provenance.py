"""Which model made a file's rows, so that no file gets those of two."""

from dataclasses import dataclass, field

from tailrace.batch.rows import Row
from tailrace.ipc.fingerprint import difference


@dataclass(frozen=True)
class Served:
    """What a server says of itself. Only Tailrace gives a fingerprint."""

    names: list[str]
    fingerprint: str | None = None
    by_name: dict[str, str | None] = field(default_factory=dict)  # a LoRA adapter has a fingerprint of its own

    def fingerprint_of(self, name: object) -> str | None:
        return self.by_name.get(str(name), self.fingerprint)


@dataclass
class Provenance:
    """What the rows so far say. Error rows say nothing, as they hold no model's words."""

    fingerprints: set[tuple[str, str]] = field(default_factory=set)  # each after the name of its model
    names: set[str] = field(default_factory=set)  # in the rows that have no fingerprint, such as the first release's
    weight_versions: set[str] = field(default_factory=set)

    def add(self, row: Row) -> None:
        if row.fingerprint:
            self.fingerprints.add((str(row.body.model), row.fingerprint))
        elif isinstance(row.body.model, str):
            self.names.add(row.body.model.rstrip("/"))
        self.weight_versions.update(row.body.weight_versions or ())

    def difference(self, served: Served) -> str | None:
        """What the server has another of."""
        if self.names and self.names.isdisjoint(name.rstrip("/") for name in served.names):
            return "model"
        if served.fingerprint is None:
            return "server" if self.fingerprints else None
        parts = (difference(each, served.fingerprint_of(name) or "") for name, each in self.fingerprints)
        return next(filter(None, parts), None)

    def has_other_weights(self, row: Row) -> bool:
        """A server that lets its weights be replaced names them in each answer."""
        versions = row.body.weight_versions
        return bool(versions) and len(self.weight_versions.union(versions or ())) > 1
