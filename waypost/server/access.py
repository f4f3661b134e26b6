"""Who may do what. Every endpoint and page asks here."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, get_args

from starlette.requests import Request as HttpRequest

from waypost import payloads
from waypost.approvals import USER
from waypost.errors import Forbidden, InvalidInput
from waypost.plain import check_name
from waypost.records import Content, Event, Request, Run
from waypost.settings.oidc import Role
from waypost.storage.listings import Decider

ADMIN_NAME = "admin"
"""The name of the admin token of the settings."""


@dataclass(frozen=True)
class Caller:
    """Who makes an HTTP request.

    Attributes:
        name: The `user` of the caller's runs, and the `by` of their decisions.
        role: What they may do on the server: "user", "approver", "auditor", "sender" or "admin".
        groups: The seats that they can fill in an `Approval`, if they are an approver or an admin.
        roles: The roles that the tools of their runs see.
        context: The context of their runs.
        user_interrupts: The setting of that name, which the server fills in.
    """

    name: str
    role: Role = "user"
    groups: Collection[str] = ()
    _: KW_ONLY
    roles: Collection[str] = ()
    context: Mapping[str, Any] = field(default_factory=dict, repr=False)
    user_interrupts: Collection[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        check_name("name", self.name)
        if self.role not in get_args(Role):
            raise InvalidInput(f"There is no role {self.role!r}. Choose from: {', '.join(get_args(Role))}.")
        if self.name == ADMIN_NAME and not self.is_admin:
            raise InvalidInput(f"The name {self.name} is kept for admins, whose runs it would reach. Choose another.")
        for what in ("groups", "roles"):
            given = getattr(self, what)
            names = (given,) if isinstance(given, str) else tuple(given or ())
            for each in names:
                check_name(what, each)
            object.__setattr__(self, what, names)

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    @property
    def reads_all(self) -> bool:
        """Whether the caller may read everyone's runs and requests."""
        return self.role in ("auditor", "admin")

    @property
    def is_read_only(self) -> bool:
        return self.role == "auditor"

    @property
    def reviews(self) -> bool:
        """Whether the caller may decide other people's requests."""
        return self.role in ("approver", "admin")

    @property
    def seat_groups(self) -> tuple[str, ...]:
        """The groups in whose name the caller decides. Being in a group makes nobody an approver."""
        return tuple(self.groups) if self.reviews else ()

    @property
    def decider(self) -> Decider | None:
        """The person whose inbox to list, or None for admins and auditors, who see every request."""
        return None if self.reads_all else Decider(self.name, self.seat_groups, tuple(self.user_interrupts))

    def need_admin(self, to: str) -> None:
        if not self.is_admin:
            raise Forbidden(f"Only an admin may {to}, and your role is {self.role}.")

    def need_auditor(self, to: str) -> None:
        if not self.reads_all:
            raise Forbidden(f"Only an auditor or an admin may {to}, and your role is {self.role}.")

    def need_to_call(self, method: str, path: str) -> None:
        """Hold the two narrow roles to their few calls, so that a new endpoint is closed to them."""
        if self.is_read_only and method not in ("GET", "HEAD") and path != "/console/logout":
            raise Forbidden("An auditor may only read, so nothing was done.")
        if self.role == "sender" and path not in ("/api/signals", "/api/me", "/console/logout"):
            raise Forbidden("A sender may only send signals, with POST /api/signals.")

    def acting_for(self, user: str | None) -> str:
        """The one user whom a call is about: by default the caller."""
        if user is None or user == self.name:
            return self.name
        self.need_admin("act for another user")
        check_name("user", user)
        return user

    def listing(self, user: str | None) -> str | None:
        """Whose runs a listing may hold. None is everyone's."""
        return user if self.reads_all else self.acting_for(user)

    def inbox(self, user: str | None) -> str | None:
        """Whose requests an inbox may hold. None is everyone's."""
        return user if self.reviews or self.reads_all else self.acting_for(user)

    def may_read(self, request: Request) -> bool:
        """A request that names groups is for those groups, and for whoever has voted on it."""
        if self.reads_all or request.user == self.name:
            return True
        if not (self.reviews and request.approval and request.approval.by):
            return self.reviews
        has_voted = any(vote.by == self.name for vote in request.votes)
        return has_voted or not request.approval.groups.isdisjoint(self.groups)

    def may_read_run(self, run: Run, around: Collection[Request]) -> bool:
        """A run reveals the requests `around` it, on its thread. So an approver must be able to read them all."""
        if not self.is_guest(run):
            return True
        return self.reviews and any(each.run_id == run.id for each in around) and all(map(self.may_read, around))

    def is_guest(self, run: Run) -> bool:
        """Whether the run is someone else's, so that the caller can reach it only through its requests."""
        return not (self.reads_all or run.user == self.name)

    def may_control(self, run: Run, verb: str) -> bool:
        """A user may "pause", "resume" and "cancel" their own run, but may not lift another's pause or stop an undo."""
        if self.is_admin:
            return True
        if self.is_read_only or run.user != self.name or run.undoes:
            return False
        return verb != "resume" or run.status == "failed" or run.paused_by == self.name

    def why_not_decide(self, request: Request) -> str | None:
        """What keeps the caller from approving a request that they can see, if anything does."""
        if self.is_read_only:
            return "An auditor may only read."
        if request.approval and request.approval.by:
            if request.may_decide(self.name, self.seat_groups):
                return None
            voted = "You have approved this. " if any(vote.by == self.name for vote in request.votes) else ""
            seats = " and ".join("its own user" if seat == USER else seat for seat in request.open_seats)
            return f"{voted}It waits for {seats}." if seats else "It is no longer open."
        if self.is_admin or (request.user == self.name and request.is_for_its_user(self.user_interrupts)):
            return None
        if not self.reviews:
            return "An approver decides this."
        return "It is your own run, so another approver decides this." if request.user == self.name else None

    def need_to_decide(self, request: Request) -> None:
        """Raise `Forbidden` if the role may not decide. Seats are checked later, from the decision's `groups`."""
        is_seated = request.approval and request.approval.by and self.may_read(request) and not self.is_read_only
        if not is_seated and (why := self.why_not_decide(request)):
            raise Forbidden(f"Request {request.id} is not yours to decide, and stays as it was. {why}")

    def view_of_request(self, request: Request) -> Request:
        """An answer under review is for its reviewers. The run's user gets it once it is approved."""
        has_seat = request.approval is not None and USER in request.approval.by
        is_withheld = request.about == "answer" and not (has_seat or self._reviews_for(request.user))
        value = None if request.state == "edited" else request.value
        return replace(request, args=None, value=value) if is_withheld else request

    def view_of_run(self, run: Run) -> Run:
        """A guest is not shown a call that is only proposed, since it may turn out to be for another group."""
        pending = [self.view_of_request(each) for each in run.pending if self.may_read(each)]
        return replace(
            run, pending=pending, _read=partial(_before_open_calls, run) if self.is_guest(run) else run._read
        )

    def view_of_event(self, run: Run, event: Event) -> Event:
        """Drafts of an answer and proposed calls are withheld here too, and so are the groups of those who vote."""
        hidden: dict[str, Any] = {}
        match event.payload:
            case payloads.Message(calls=calls) if self.is_guest(run):
                hidden["calls"] = [each if each["name"] == "final_answer" else {**each, "args": None} for each in calls]
            case payloads.Updates() | payloads.Stream() if self.is_guest(run):
                hidden["value"] = None  # A graph's state holds its proposed calls, in any shape.
            # An edit's events do not say whether it is of an answer or of a plan.
            case (
                payloads.Asked(about="answer") | payloads.Voted(tool=None) | payloads.Decided(tool=None, state="edited")
            ) if not self._reviews_for(run.user):
                hidden = {"args": None, "value": None}
        if isinstance(event.payload, payloads.Voted | payloads.Refused) and not self.reads_all:
            hidden["groups"] = None
        if not hidden:
            return event
        return replace(event, data={name: hidden.get(name, value) for name, value in event.data.items()})

    def _reviews_for(self, user: str | None) -> bool:
        return self.reads_all or (self.reviews and user != self.name)


def _before_open_calls(run: Run) -> Content:
    answered = {getattr(message, "tool_call_id", None) for message in run.messages}
    said = [each for each in run.messages if all(call["id"] in answered for call in getattr(each, "tool_calls", ()))]
    return Content(lambda: said, run.output, run.input)


Authenticate = Callable[[HttpRequest], Caller | Awaitable[Caller | None] | None]
"""A host's function that says who makes a request. It cannot read the body."""
