"""A batch of episodes. The first rank runs all environments and tools, so one with state does not notice the layout."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from functools import partial
from typing import Any

from drivetrain.activity import phase
from drivetrain.config.rollouts import EpisodeConfig
from drivetrain.console import log
from drivetrain.data.example import TokenSequence
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.errors import InputError, LateInputError, SaveAndAbort, blame
from drivetrain.generation.request import Reply, Turns
from drivetrain.parallel.group import Group
from drivetrain.rollouts.tools.call_format import CallFormat
from drivetrain.rollouts.tools.episode import Episode, Transcript, as_text
from drivetrain.rollouts.tools.toolbox import Toolbox
from drivetrain.rollouts.tools.worker import ToolWorker
from drivetrain.user_code import describe_error

_PATIENCE = 0.25  # seconds in a batch that decoding waits for calls, so that quick ones always return at the same step
_POLL_SECONDS = 0.5

Key = tuple[int, int]


def on_rank0(world: Group, job: Callable[[], Any]) -> Any:
    """Runs a job on the first rank. Every rank gets its result, or raises its error."""
    try:
        own = job() if world.rank == 0 else None
    except InputError as error:
        own = LateInputError(str(error))
    except SaveAndAbort as error:
        own = error
    if isinstance(outcome := world.broadcast_object(own), SaveAndAbort):
        raise own or outcome  # only the first rank's has its cause
    return outcome


class Episodes(Turns):
    """The tools' side of decoding. All ranks make the same calls, and raise any error together."""

    def __init__(self, toolbox: Toolbox, form: CallFormat, settings: EpisodeConfig, world: Group) -> None:
        self.toolbox, self.form, self.settings, self.world = toolbox, form, settings, world
        self.episodes: list[Episode] = []
        """On the first rank, those of the latest batch."""
        self._idle = defaultdict[str | None, list[ToolWorker]](list)  # by factory. As in TRL, environments are reused
        self._waiting: dict[Key, Episode] = {}
        self._samples, self._patience, self._warned = 1, 0.0, set[str]()

    def start(self, prompts: list[Prompt], samples: int) -> list[Prompt]:
        """Starts each prompt's episodes, and returns the prompt of each, with what its environment has added."""
        self._samples, self._patience = 1 if self.toolbox.factories else samples, _PATIENCE
        each = [prompt for prompt in prompts for _ in range(samples)]
        changed = on_rank0(self.world, partial(self._start, each))
        return [
            replace(prompt, **changes) if changes else prompt for prompt, changes in zip(each, changed, strict=True)
        ]

    def exchange(self, stopped: list[Reply], busy: bool) -> dict[Key, list[int]] | None:
        by_rank = self.world.all_gather_object((stopped, busy))
        replies = {reply.key: reply for theirs, _ in by_rank for reply in theirs}
        return on_rank0(self.world, partial(self._exchange, replies, any(theirs for _, theirs in by_rank)))

    def finish(self, replies: list[Reply]) -> list[Transcript]:
        """Each episode's transcript, given its whole reply."""
        return on_rank0(self.world, partial(self._finish, replies))

    def rewards(self) -> list[Any] | None:
        """On the first rank, what each environment's `get_reward` returns, or None if none has that."""
        scored = [each for each in self.episodes if hasattr(each.environment, "get_reward")]
        results = dict(zip(scored, self._all("get_reward", {e: e.environment.get_reward for e in scored}), strict=True))
        return [results.get(each) for each in self.episodes] if scored else None

    def close(self) -> None:
        """Ends the threads."""
        for worker in (*(each.worker for each in self.episodes), *(w for pool in self._idle.values() for w in pool)):
            worker.close()

    def _start(self, prompts: list[Prompt]) -> list[dict[str, Any]]:
        """Makes the episodes, and returns what changes in each one's prompt."""
        for each in self.episodes:
            self._idle[self.toolbox.factory_of(each.prompt.row)].append(each.worker)
        self.episodes, self._waiting = [], {}
        for prompt in prompts:
            pool = self._idle[self.toolbox.factory_of(prompt.row)]
            worker = pool.pop(0) if pool else ToolWorker()
            self.episodes.append(Episode(prompt, self.toolbox.tools_with(None), worker, self.form, self.settings))
        if not self.toolbox.factories:
            return [{} for _ in prompts]
        observations = self._all("factory or reset", {each: partial(self._reset, each) for each in self.episodes})
        return [self._observe(*each) for each in zip(self.episodes, observations, strict=True)]

    def _reset(self, episode: Episode) -> Any:
        """In an episode's own thread, gives it an environment and resets that."""
        name, worker = self.toolbox.factory_of(episode.prompt.row), episode.worker
        if worker.environment is None:
            worker.environment = self.toolbox.factories[name]()
        episode.environment = worker.environment
        row = {key: value for key, value in episode.prompt.row.items() if name is None or key != "environment"}
        return worker.environment.reset(**copy.deepcopy(row))

    def _observe(self, episode: Episode, observation: Any) -> dict[str, Any]:
        """Gives an episode's prompt its environment's tools and first observation, and returns those changes."""
        prompt, start = episode.prompt, episode.prompt.start
        assert isinstance(start, ChatRow)
        with blame(prompt.origin):
            episode.tools, (*earlier, last) = self.toolbox.tools_with(episode.environment), start.messages
            last = last | {"content": last["content"] + ("" if observation is None else as_text(observation, "reset"))}
            schemas = self.toolbox.schemas(episode.tools.values())
            episode.arguments = start.template_args | ({"tools": schemas} if schemas else {})
            start = ChatRow([*earlier, last], start.first_reply, episode.arguments)
            tokens, images = self.form.renderer.prompt_with_images(start)
            if (limit := prompt.limit + len(prompt.tokens) - len(tokens)) < 1:
                raise InputError("with its environment's tools and observation, the prompt fills data.max_length")
        changes = {"sequences": (TokenSequence.completing(tokens, [], images),), "start": start, "limit": limit}
        episode.prompt = replace(prompt, **changes)  # type: ignore[arg-type]
        return changes

    def _all(self, name: str, jobs: dict[Episode, Callable[[], Any]]) -> list[Any]:
        """Runs a job in each episode's thread, all at once. Only `run.timeout` limits them."""
        with phase(f"an environment's {name}", foreign=True):
            futures = [episode.worker.submit(job) for episode, job in jobs.items()]
            for episode, future in zip(jobs, futures, strict=True):
                if (error := future.exception()) is not None:
                    raise SaveAndAbort(
                        f"the environment's {name} raised {describe_error(error)}, on {episode.prompt.origin}"
                    )
        return [future.result() for future in futures]

    def _exchange(self, stopped: dict[Key, Reply], busy: bool) -> dict[Key, list[int]] | None:
        """Starts the new calls, and answers those of earlier exchanges that have returned.

        While nothing is being decoded, the new ones count too, and it waits a little for the first.
        """
        due = dict(self._waiting)
        for key, reply in sorted(stopped.items()):
            self._waiting[key] = episode = self.episodes[key[0] * self._samples + key[1]]
            episode.start_calls(reply)
        if not (busy or self._waiting):
            return None
        due |= {key: each for key, each in self._waiting.items() if not (busy and each.calls)}
        with phase("the tools"):
            if pending := [future for each in due.values() for future in each.pending]:
                began = time.monotonic()
                wait(pending, self._patience)
                self._patience = max(self._patience - (time.monotonic() - began), 0)
            if not busy and all(each.pending for each in due.values()):
                seconds = min(_POLL_SECONDS, *(each.deadline - time.monotonic() for each in due.values()))
                wait([future for each in due.values() for future in each.pending], max(seconds, 0), FIRST_COMPLETED)
        return {key: self._waiting.pop(key).answer() for key, each in due.items() if not each.pending}

    def _finish(self, replies: list[Reply]) -> list[Transcript]:
        for episode, reply in zip(self.episodes, replies, strict=True):
            episode.read(reply)
            for name in episode.failures.keys() - self._warned:
                log.warning(
                    f"the tool {name} {episode.failures[name]}, on {episode.prompt.origin}. The model is told of each "
                    "such failure, and the metric tool_errors counts them"
                )
                self._warned.add(name)
        return [episode.transcript for episode in self.episodes]
