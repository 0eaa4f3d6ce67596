"""Replicas on Ray Serve, which run a served policy's network. Episodes, versions and the log stay with the server."""

import contextlib
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from stampede.arrays import Arrays
from stampede.errors import BadInput
from stampede.importing import import_extra
from stampede.policies.decider import Decider
from stampede.service.launchers.on_ray import RayBackend
from stampede.service.serving.served import KEPT_VERSIONS, Compute, Version


class Replica:
    def __init__(self) -> None:
        self._deciders: OrderedDict[str, Decider] = OrderedDict()
        self._rng = np.random.default_rng()

    async def __call__(self, stored: list[Any], obs: Arrays, with_value: bool) -> Arrays:
        """`stored` has a reference to the `Decider`. It is in a list, or Ray would fetch it for every call."""
        name = stored[0].hex()
        decider = self._deciders[name] = self._deciders.pop(name) if name in self._deciders else await stored[0]
        if len(self._deciders) > KEPT_VERSIONS:
            self._deciders.popitem(last=False)
        return decider.decide(obs, self._rng, with_value)


@contextlib.contextmanager
def replicas_on_ray(count: int) -> Iterator[Compute]:
    """Starts replicas with a CPU each, on the cluster in RAY_ADDRESS or an embedded one. Ray Serve keeps them alive."""
    import_extra("fastapi", "replicas")
    from ray import serve

    with contextlib.ExitStack() as stack:
        backend = RayBackend(stack)
        if count > backend.resources.cpus:
            raise BadInput(f"{count} replicas need a CPU each, and {backend.resources.cpus:g} are free.")
        stack.enter_context(backend.start())
        quiet, name = {"log_level": "WARNING", "enable_access_log": False}, f"stampede-{secrets.token_hex(4)}"
        serve.start(proxy_location="Disabled", logging_config=quiet)  # its proxy would answer without the token
        deployment = serve.deployment(num_replicas=count, logging_config=quiet)(Replica)
        stack.callback(serve.delete, name)
        handle = serve.run(deployment.bind(), name=name, route_prefix=None)
        stored: weakref.WeakKeyDictionary[Version, Any] = weakref.WeakKeyDictionary()

        async def compute(version: Version, obs: Arrays, with_value: bool) -> Arrays:
            if version not in stored:
                stored[version] = ray.put(version.decider)
            for _ in range(count):
                with contextlib.suppress(ray.exceptions.RayActorError):  # its replica has died, so another decides
                    return await handle.remote([stored[version]], obs, with_value)
            return await handle.remote([stored[version]], obs, with_value)

        yield compute
