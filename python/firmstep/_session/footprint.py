"""All the memory that training takes."""

from typing import NamedTuple

from .._base.sizes import format_size


class Footprint(NamedTuple):
    """In bytes. `str(footprint)` is a table."""

    parameters: int
    engine: int | None
    """Its planned memory, parameters included, or None if it does not tell."""
    optimizer: int
    accumulation: int

    @property
    def total(self) -> int:
        """Without an engine's figure, this leaves out activations and gradients."""
        engine = self.parameters if self.engine is None else self.engine
        return engine + self.optimizer + self.accumulation

    def __str__(self) -> str:
        rows = {"parameters": self.parameters}
        if self.engine is not None:
            rows["rest of the engine"] = self.engine - self.parameters
        rows["optimizer"] = self.optimizer
        if self.accumulation:
            rows["sum of gradients"] = self.accumulation
        rows["total" if self.engine is not None else "total, without the engine"] = self.total
        return "\n".join(f"{name:26}{n:>15,} B{format_size(n):>12}" for name, n in rows.items())
