"""Settings for workers and the queue."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from waypost.settings.section import Section


class WorkerSettings(Section):
    """The `[worker]` table."""

    concurrency: PositiveInt = 50
    """The runs that one worker drives at once."""
    per_user: PositiveInt | None = None
    """The runs of one user that the whole fleet drives at once. Runs with no user are not counted."""
    grace: NonNegativeFloat = 20.0
    """The seconds that a stopping worker gives to model calls and reads. Writes are always waited for."""
    connections: PositiveInt = 8
    """Each process's connections to PostgreSQL, besides the one that renews leases."""
    namespace: str = Field(default="waypost", pattern=r"^[A-Za-z0-9_.-]{1,60}$")
    """The start of every key in Redis."""
