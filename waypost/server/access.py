"""Who may do what. Every endpoint and page asks here."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from waypost.errors import Forbidden
from waypost.records import Event, Request, Run
from waypost.runs.starting import check_name
from waypost.storage.tokens import Token


@dataclass(frozen=True)
class Caller:
    """The holder of a valid token. `user_interrupts` is the setting of that name."""

    token: Token
    user_interrupts: Collection[str] = ()

    @property
    def name(self) -> str:
        return self.token.name

    @property
    def is_admin(self) -> bool:
        return self.token.role == "admin"

    @property
    def reviews(self) -> bool:
        """Whether other people's requests are the caller's business."""
        return self.token.role in ("approver", "admin")

    def need_admin(self, to: str) -> None:
        if not self.is_admin:
            raise Forbidden(f"Only an admin may {to}, and this token's role is {self.token.role}.")

    def acting_for(self, user: str | None) -> str:
        """The one user whom a call is about: by default the caller."""
        if user is None or user == self.name:
            return self.name
        self.need_admin("act for another user")
        check_name("user", user)
        return user

    def listing(self, user: str | None) -> str | None:
        """Whose runs a listing may hold. None is everyone's."""
        return None if user is None and self.is_admin else self.acting_for(user)

    def inbox(self, user: str | None) -> str | None:
        """Whose requests an inbox may hold. None is everyone's."""
        return user if self.reviews else self.acting_for(user)

    def why_not_decide(self, request: Request) -> str | None:
        """What keeps the caller from deciding a request that they can see, if anything does."""
        if self.is_admin or self._is_asked(request):
            return None
        if not self.reviews:
            return "An approver decides this."
        return "It is your own run, so another approver decides this." if request.user == self.name else None

    def need_to_decide(self, request: Request) -> None:
        if why := self.why_not_decide(request):
            raise Forbidden(f"Request {request.id} is not yours to decide, and stays as it was. {why}")

    def view_of_request(self, request: Request) -> Request:
        """An answer under review is for its reviewers. The run's user gets it once it is approved."""
        is_withheld = request.about == "answer" and not self._reviews_for(request.user)
        return replace(request, args=None) if is_withheld else request

    def view_of_run(self, run: Run) -> Run:
        return replace(run, pending=[self.view_of_request(each) for each in run.pending]) if run.pending else run

    def view_of_event(self, run: Run, event: Event) -> Event:
        is_withheld = event.type == "request" and event.data["about"] == "answer" and not self._reviews_for(run.user)
        return replace(event, data={**event.data, "args": None}) if is_withheld else event

    def _reviews_for(self, user: str | None) -> bool:
        return self.is_admin or (self.reviews and user != self.name)

    def _is_asked(self, request: Request) -> bool:
        # A graph's own `interrupt("Send the money?")` is of kind "question" too, and "yes" would approve it.
        return (
            request.user == self.name
            and request.kind == "question"
            and (request.about == "question" or request.workflow in self.user_interrupts)
        )
