"""The client of `stampede serve` and of a run with `env.external`. Importing it loads only the standard library."""

import http.client
import json
import math
import os
import threading
import time
import urllib.parse
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stampede.envs.spaces.names import by_name, plain
from stampede.errors import BadInput, RunFailure

_MASK = "action_mask"
_PASSING = (429, 502, 503, 504)  # statuses after which a request is repeated
_SECONDS_BETWEEN_TRIES = 0.1


class _Episode(str):
    """An episode's name, which also counts its decisions. So the client keeps nothing of an abandoned episode."""

    steps = 0


class Client:
    """Plays episodes against the server at `url`. Threads and forked processes may share one client.

    `token` is by default STAMPEDE_TOKEN. A request that does not get through is repeated for `patience` seconds, and
    never counts twice. `timeout` limits the wait for an answer, which is long while a run starts or learns.
    A request that is refused raises `BadInput`. A server that is gone, or a run that has ended, raises `RunFailure`.
    """

    def __init__(self, url: str, token: str | None = None, patience: float = 30, timeout: float = 600) -> None:
        try:
            self._url = urllib.parse.urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.port == 0:
                raise ValueError
        except ValueError:
            raise BadInput(f"{url!r} is not a URL such as http://127.0.0.1:8000.") from None
        token = (os.environ.get("STAMPEDE_TOKEN", "") if token is None else token).strip()
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._patience, self._timeout, self._own = patience, timeout, threading.local()
        self._schemas: dict[str, Any] | None = None

    def start_episode(self, episode_id: str | None = None) -> str:
        """The new episode's name, which the other methods take. It is `episode_id` if you give one."""
        return _Episode(self._request("POST", "/episodes", episode=episode_id or uuid.uuid4().hex)["episode"])

    def get_action(
        self, episode: str, observation: Any, info: Mapping[str, Any] | None = None, agent: str | None = None
    ) -> Any:
        """The action, as the environment's `step` takes it. Of `info`, only the action mask is sent.

        In a team, each `agent` has an episode of its own.
        """
        return self.decide(episode, observation, info, agent)["action"]

    def decide(
        self,
        episode: str,
        observation: Any,
        info: Mapping[str, Any] | None = None,
        agent: str | None = None,
        value: bool = False,
    ) -> dict[str, Any]:
        """Like `get_action`, but gives the whole answer: `action`, `probability`, `version`, `step` and any `value`."""
        asked = self._shown(observation, info) | {"agent": agent, "value": value or None}
        once = {"step": episode.steps} if isinstance(episode, _Episode) else {"id": uuid.uuid4().hex}
        answer = self._in_episode(episode, "action", **asked, **once)
        if isinstance(episode, _Episode):
            episode.steps = answer["step"] + 1
        return answer | {"action": _rebuilt(answer["action"], self._schema_of("action"))}

    def log_returns(self, episode: str, reward: float, step: int | None = None, id: str | None = None) -> None:
        """Adds a reward to the latest decision, or to the one at `step`. Rewards with the same `id` count once."""
        if step is None and isinstance(episode, _Episode) and episode.steps:
            step = episode.steps - 1
        reward = float(reward.item() if hasattr(reward, "item") else reward)
        self._in_episode(episode, "reward", reward=reward, step=step, id=uuid.uuid4().hex if id is None else str(id))

    def end_episode(
        self, episode: str, observation: Any = None, terminated: bool = False, info: Mapping[str, Any] | None = None
    ) -> None:
        """Say `terminated` if the task itself has ended. Otherwise a learner takes it that more would have followed."""
        final = self._shown(observation, info) | {"terminated": bool(terminated)}
        self._in_episode(episode, "end", step=getattr(episode, "steps", None), **final)

    def policy(self) -> dict[str, Any]:
        """The served `version`, where it came from, the `earlier` ones, and the schemas of the spaces."""
        return self._request("GET", "/policy")

    def change_policy(self, source: str | Path | None = None, which: str | None = None) -> str:
        """Has the server change to a run's policy, a policy's file or an earlier version. Returns the new version.

        The path is the server's, in the folder that holds its first source. Without one, it reads that source again.
        """
        return self._request("PUT", "/policy", source=source and str(source), policy=which)["version"]

    def close(self) -> None:
        """Closes this thread's connection. The next request opens a new one."""
        if getattr(self._own, "process", None) == os.getpid():
            self._own.connection.close()

    def _schema_of(self, name: str) -> dict[str, Any]:
        self._schemas = self._schemas or self.policy()
        return self._schemas[name]

    def _shown(self, observation: Any, info: Mapping[str, Any] | None) -> dict[str, Any]:
        """Leaves out what the policy does not read, which may be large or private."""
        if isinstance(named := by_name(observation), dict) and (keys := self._schema_of("observation").get("x-keys")):
            wanted = set(map(plain, keys))
            observation = {str(key): value for key, value in named.items() if plain(key) in wanted}
        return {"observation": observation, "info": {_MASK: info[_MASK]} if info and _MASK in info else None}

    def _in_episode(self, episode: str, verb: str, **body: Any) -> dict[str, Any]:
        return self._request("POST", f"/episodes/{urllib.parse.quote(episode, safe='')}/{verb}", **body)

    def _request(self, method: str, path: str, **body: Any) -> dict[str, Any]:
        given = {key: value for key, value in body.items() if value is not None}
        data, deadline = json.dumps(given, default=_for_json).encode() if body else None, math.inf
        while True:
            try:
                status, answer = self._exchange(method, path, data)
            except TimeoutError:
                raise RunFailure(f"{self._url.netloc} has not answered within {self._timeout:g} seconds.") from None
            except (OSError, http.client.HTTPException) as error:
                status, answer = 503, {"error": f"Cannot reach {self._url.netloc}: {error}"}
            if status == 200:
                return answer
            if status not in _PASSING or time.monotonic() > deadline:
                is_ours = 400 <= status < 500 and status not in (410, *_PASSING)
                raise (BadInput if is_ours else RunFailure)(answer["error"])
            # The first repeat comes at once, since the server may only have closed a connection that was idle.
            time.sleep(_SECONDS_BETWEEN_TRIES * math.isfinite(deadline))
            deadline = min(deadline, time.monotonic() + self._patience)

    def _exchange(self, method: str, path: str, data: bytes | None) -> tuple[int, dict[str, Any]]:
        own, url = self._own, self._url
        if getattr(own, "process", None) != os.getpid():
            kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
            own.process, own.connection = os.getpid(), kind(url.hostname or "", url.port, timeout=self._timeout)
        try:
            own.connection.request(method, url.path.rstrip("/") + path, data, self._headers)
            response = own.connection.getresponse()
            text = response.read()
        except BaseException:  # also Ctrl-C, after which the next request would get this one's answer
            own.connection.close()
            raise
        if response.getheader("Content-Type") == "application/json":
            answer = json.loads(text)
            if response.status == 200 or "error" in answer:
                return response.status, answer
        error = f"{url.netloc} has answered {response.status} {response.reason}, and not as Stampede does."
        return max(response.status, 400), {"error": error}


def _for_json(value: Any) -> Any:
    """Any mapping as a dictionary, an array or a tensor as lists, and a database's Decimal as a float."""
    if hasattr(value, "keys"):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__float__"):
        return float(value)
    raise BadInput(f"An observation holds numbers, arrays, lists and dictionaries, but no {type(value).__name__}.")


def _rebuilt(action: Any, schema: dict[str, Any]) -> Any:
    """An action from JSON with the types of its space. A Discrete one stays a plain int."""
    if "x-keys" in schema:
        return {key: _rebuilt(action[str(key)], schema["properties"][str(key)]) for key in schema["x-keys"]}
    if "x-dtype" not in schema:
        return tuple(map(_rebuilt, action, schema["prefixItems"])) if "prefixItems" in schema else action
    if schema["type"] == "integer":
        return action
    import numpy

    return numpy.array(action, schema["x-dtype"])
