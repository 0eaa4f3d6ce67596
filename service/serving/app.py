"""The ASGI app: its routes, who may call them, and the limits of a request."""

import asyncio
import hmac
import ipaddress
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import prometheus_client
import pydantic
import pydantic_core
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from stampede.errors import BadInput
from stampede.service.serving import openapi
from stampede.service.serving.episodes import Episodes
from stampede.service.serving.messages import NAME, Act, Change, End, Message, Refusal, Reward, Start
from stampede.service.serving.metrics import Metrics

log = logging.getLogger(__name__)

_MOST_AT_ONCE, _SECONDS_FOR_BODY = 4096, 30


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    handle: Callable[..., Awaitable[Any]]  # takes any episode's name, and then any body
    body: type[Message] | None = None


class App(Starlette):
    """With a `token`, every request but the health check needs it. Without one, browsers' requests are refused."""

    def __init__(
        self,
        episodes: Episodes,
        metrics: Metrics,
        token: str | None,
        change: Callable[[Change], Awaitable[Any]] | None = None,
    ) -> None:
        self._episodes, self._metrics, self._token, self._under_way = episodes, metrics, token, 0
        metrics.episodes.set_function(lambda: len(episodes.running))
        metrics.forgotten.set_function(lambda: episodes.forgotten)
        self._operations = [
            Operation("POST", "/episodes/{episode}/action", "Decide on an action.", episodes.act, Act),
            Operation("POST", "/episodes/{episode}/reward", "Report a reward.", episodes.reward, Reward),
            Operation("POST", "/episodes/{episode}/end", "End an episode.", episodes.end, End),
            Operation("POST", "/episodes", "Start an episode.", episodes.start, Start),
            Operation("GET", "/policy", "The version, and the schemas of its spaces.", self._policy),
            *([Operation("PUT", "/policy", "Change to another version.", change, Change)] if change else []),
            Operation("GET", "/health", "Whether the server answers.", self._health),
            Operation("GET", "/metrics", "Metrics for Prometheus.", self._prometheus),
            Operation("GET", "/openapi.json", "This description.", self._openapi),
        ]
        routes = [Route(each.path, self._endpoint(each), methods=[each.method]) for each in self._operations]
        super().__init__(routes=routes, exception_handlers={HTTPException: _no_such_route})

    def _endpoint(self, operation: Operation) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            began, self._under_way = time.perf_counter(), self._under_way + 1
            try:
                if operation.path != "/health":
                    self._admit(request)
                body = [await self._read(request, operation.body)] if operation.body else []
                result = await operation.handle(*map(_checked_name, request.path_params.values()), *body)
                response = result if isinstance(result, Response) else _json(result)
            except BadInput as error:
                response = _json({"error": f"{error!s:.2000}"}, error.status if isinstance(error, Refusal) else 422)
            except Exception as error:
                log.warning(f"A request has failed: {error!r:.2000}", extra={"topic": type(error).__name__})
                response = _json({"error": f"The server has failed with {type(error).__name__}. See its output."}, 500)
            finally:
                self._under_way -= 1
            self._metrics.requests.labels(operation.path, response.status_code).observe(time.perf_counter() - began)
            return response

        return endpoint

    def _admit(self, request: Request) -> None:
        headers = request.headers
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token.encode())):
                raise Refusal(
                    401, "Send the server's STAMPEDE_TOKEN in the header Authorization, after Bearer and a space."
                )
        elif "origin" in headers or not is_loopback(re.sub(r":\d+$|[\[\]]", "", headers.get("host", "localhost"))):
            # A page in a browser on this machine could otherwise send requests, also through a name of its own.
            raise Refusal(403, "Without STAMPEDE_TOKEN, the server answers only programs that call it as localhost.")
        if self._under_way > _MOST_AT_ONCE:
            raise Refusal(429, f"The server takes at most {_MOST_AT_ONCE:,} requests at once. Try again.")

    async def _read(self, request: Request, kind: type[Message]) -> Message:
        body, limit = bytearray(), self._episodes.reader.largest_body
        try:
            async with asyncio.timeout(_SECONDS_FOR_BODY):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise Refusal(413, f"A request to this policy may have at most {limit:,} bytes.")
            return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The request's body has not arrived within {_SECONDS_FOR_BODY} seconds.") from None
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            where = ".".join(map(str, first["loc"]))[:100] or "The body"
            hint = f" The keys are {', '.join(kind.model_fields)}." * (first["type"] == "extra_forbidden")
            raise Refusal(400 if first["type"] == "json_invalid" else 422, f"{where}: {first['msg']}.{hint}") from None

    async def _policy(self) -> dict[str, Any]:
        return self._episodes.responder.describe() | openapi.schemas_of(self._episodes.reader.spec)

    async def _health(self) -> dict[str, Any]:
        return {"status": "ok"}

    async def _prometheus(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _openapi(self) -> dict[str, Any]:
        return openapi.describe(self._operations, self._episodes.reader.spec, bool(self._token))


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise BadInput("An episode's name has up to 128 letters, digits and underscores, and after the first also .:-")
    return name


def _json(content: Any, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(pydantic_core.to_json(content, inf_nan_mode="null"), status, headers, "application/json")


async def _no_such_route(request: Request, error: Any) -> Response:
    return _json({"error": f"{error.detail}. /openapi.json lists the paths and their methods."}, error.status_code)
