"""A request on its way to a scheduler, and all that another scheduler would need to go on with it."""

from collections.abc import Callable

from msgspec.structs import replace

from tailrace.ipc.event_log import Event, EventLog, StopChoice, Submit, Tokens
from tailrace.ipc.pool import Placement
from tailrace.workers.lane import Lane
from tailrace.workers.outbox import Outbox

_EVENTS_PER_PACK = 64


class Submission:
    """Keeps a copy of the request's log, which it fills as it passes each event on to `reader`.

    Plain events go around `take`: `one_pass` appends each one's token to `run`, and gives it to `lane` or `reader`.
    """

    __slots__ = ("_lends_copies", "_log", "_outbox", "lane", "placement", "reader", "run", "submit")

    reader: Callable[[Event], None]

    def __init__(self, submit: Submit, outbox: Outbox, *, runs_user_code: bool = False) -> None:
        self.submit = submit
        self.placement: Placement | None = None
        self._outbox = outbox
        self._log = EventLog(_EVENTS_PER_PACK)
        self.run = self._log.run
        self.lane = Lane(submit.request_id)
        self._lends_copies = runs_user_code  # a plugin may change the list of ids that it is given

    def take(self, event: Event) -> None:
        self._log.append(event)
        if self._lends_copies and type(event) is Tokens:
            event = replace(event, token_ids=event.token_ids[:])
        self.reader(event)

    def send_to(self, placement: Placement) -> None:
        self.placement = placement
        submit = replace(self.submit, request_id=placement.log_id, log=self._log.pack())
        submit.has_moved, submit.has_crashed_elsewhere = placement.has_moved, placement.has_crashed_elsewhere
        submit.router_id = self.submit.request_id
        self._outbox.to_scheduler(placement, submit)

    def stop_choice(self, choice: int) -> None:
        assert self.placement is not None
        self.submit.stopped_choices.append(choice)
        self._outbox.to_scheduler(self.placement, StopChoice(self.placement.log_id, choice))
