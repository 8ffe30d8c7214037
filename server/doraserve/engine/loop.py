"""The step loop: one thread, which alone touches the scheduler and runs the model."""

import logging
import math
import queue
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from doraserve.errors import DoraserveError, NumericalError
from doraserve.model.job import Job
from doraserve.model.runner import Launched, Runner, Token
from doraserve.scheduling.scheduler import Chunk, Scheduler
from doraserve.scheduling.sequence import FinishReason

log = logging.getLogger(__name__)

NOT_FINITE = (
    "the model's output for this request is NaN or infinite; check the adapter, or serve a wider "
    "--dtype"
)


class Output(NamedTuple):
    """What one step did for one job. After `finish_reason` or `error` there is no more."""

    job: Job
    started: float  # When the step was launched.
    scored: Sequence[Token] = ()
    token: Token | None = None
    finish_reason: FinishReason | None = None
    error: DoraserveError | None = None


class StepLoop:
    """`add`, `cancel` and `stop` may be called from any thread."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler[Job], deliver: Callable[[list[Output]], object]
    ) -> None:
        self.scheduler = scheduler
        self.busy_since: float | None = None  # When the step that is under way began.
        self._runner, self._deliver = runner, deliver
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: set[Job] = set()
        self._in_flight: tuple[Launched, float] | None = None
        # Outputs wait for the next step's kernels if they can, or whoever takes them would compete
        # for the GIL with the Python that launches those.
        self._outputs: list[Output] = []
        runner.model.batch.meanwhile = self._hand_over

    def add(self, job: Job) -> None:
        def add() -> None:
            self._jobs.add(job)
            self.scheduler.add(job)

        self._inbox.put(add)

    def cancel(self, job: Job) -> None:
        self._inbox.put(lambda: self._drop(job))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        while self._read_inbox():
            self.busy_since = time.monotonic()
            self.step()
            if not self._runner.model.is_replayed:
                self._hand_over()
            self.busy_since = None

    def step(self) -> None:
        """Launch a step, then finish the one before it, which a GPU was running meanwhile."""
        if any(job.needs_history for job in self.scheduler.running):
            self._finish()
        plan, started = self.scheduler.plan(), time.monotonic()
        try:
            launched = self._runner.launch(plan, self._in_flight[0] if self._in_flight else None)
        except Exception:
            self._finish()
            self._run_one_by_one(plan, started)
            return
        self._finish()
        self._in_flight = (launched, started) if plan else None
        if not self._runner.is_asynchronous:
            self._finish()

    def _read_inbox(self) -> bool:
        while not self._inbox.empty() or not (self._jobs or self._in_flight):
            if not self._jobs:
                self._hand_over()
            if (command := self._inbox.get()) is None:
                return False
            command()
            del command  # It must not keep a job, and so an adapter, alive while the loop waits.
        return True

    def _hand_over(self) -> None:
        if self._outputs:
            outputs, self._outputs = self._outputs, []
            self._deliver(outputs)

    def _finish(self) -> None:
        if self._in_flight is None:
            return
        (launched, started), self._in_flight = self._in_flight, None
        for chunk, scored, token in launched.results():
            job = chunk.sequence
            if job not in self._jobs:
                continue
            if not all(math.isfinite(t.logprob) for t in (*scored, token) if t is not None):
                self._fail(job, NumericalError(NOT_FINITE), started)
                continue
            self.scheduler.commit(chunk, token.id if token else None)
            if job.finish_reason:
                self._jobs.remove(job)
            self._outputs.append(Output(job, started, scored, token, job.finish_reason))
        if not self._jobs:
            self._runner.model.batch.clear()

    def _run_one_by_one(self, plan: Sequence[Chunk[Job]], started: float) -> None:
        """Find the requests that made a step fail. Running a chunk twice does no harm."""
        for chunk in plan:
            if chunk.sequence not in self._jobs:
                continue
            try:
                self._in_flight = self._runner.launch([chunk]), started
            except DoraserveError as error:
                self._fail(chunk.sequence, error, started)
            except Exception as error:
                log.exception("A request failed in the model")
                self._runner.model.operator.synchronize()  # Raises if the device itself is lost.
                failure = DoraserveError(
                    f"the model failed on this request: {type(error).__name__}"
                )
                self._fail(chunk.sequence, failure, started)
            self._finish()

    def _fail(self, job: Job, error: DoraserveError, started: float) -> None:
        self._drop(job)
        self._outputs.append(Output(job, started, error=error))

    def _drop(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            self.scheduler.remove(job)
        if not self._jobs:
            self._runner.model.batch.clear()
