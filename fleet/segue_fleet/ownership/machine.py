"""What the three machines have in common: a phase, and a table that alone says which phase comes next.

A machine is told an event and answers with effects, which its driver performs. A row of its table reads: in this phase,
on this event, call this action, and go to that phase. An action never names a phase. Where it has a choice, the row
lists the effects that it may ask for, each with the phase in which the machine awaits that effect's result.
"""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from segue_fleet.ownership.effects import Effect
from segue_fleet.ownership.events import Event, Signal

_M = TypeVar("_M")
_E = TypeVar("_E", bound=Event)
_Fx = TypeVar("_Fx", bound=Effect, covariant=True)
Choices = dict[type[Effect], StrEnum]


class Row(NamedTuple):
    action: Callable[[Any, Any], Sequence[Any]]
    to: StrEnum | None
    """None stays in the phase."""
    choices: Choices
    """The last effect that is listed here overrules `to`."""


def row(
    phase: StrEnum | None,
    event: type[_E],
    action: Callable[[_M, _E], Sequence[Effect]],
    to: StrEnum | None,
    choices: Choices | None = None,
) -> tuple[tuple[StrEnum | None, type[Event]], Row]:
    """A row with no phase holds wherever a phase has no row of its own, until the machine is done."""
    return (phase, event), Row(action, to, choices or {})


class Machine(Generic[_Fx]):
    table: ClassVar[dict[tuple[StrEnum | None, type[Event]], Row]]
    rests: ClassVar[frozenset[str]] = frozenset({"done"})
    """The phases in which its driver returns to its caller."""

    phase: StrEnum
    now = 0.0
    """The time of day, as it is compared with times that other processes have stored."""

    @property
    def done(self) -> bool:
        """Its last effects only tidy up, and may fail."""
        return self.phase == "done"

    def step(self, event: Event, now: float) -> Sequence[_Fx]:
        """A signal that has no row is ignored. Any other such event is a bug."""
        if self.phase == "done":
            return ()
        table, kind = self.table, Signal if isinstance(event, Signal) else type(event)
        if (found := table.get((self.phase, kind)) or table.get((None, kind))) is None:
            if kind is Signal:
                return ()
            raise ValueError(f"no transition for {kind.__name__} in the phase {self.phase.name}")
        self.now = now
        effects, phase = found.action(self, event), found.to or self.phase
        for effect in effects:
            phase = found.choices.get(type(effect), phase)
        self.phase = phase
        return effects
