"""Patches vLLM's HTTP server: its authentication, its limit of files and its exit status."""

import functools
import resource
import sys
from typing import Any

OPEN_PATHS = ("/health", "/metrics")
_ENOUGH_FILES = 4096  # sixteen connections for each request of the largest default batch


@functools.cache
def guard_every_route() -> None:
    """Makes a server with an API key ask for it on every route but `OPEN_PATHS`.

    vLLM guards only a few prefixes, so `/invocations` would generate for anyone.
    """
    from starlette.datastructures import Headers
    from starlette.responses import JSONResponse
    from vllm.entrypoints.serve.middleware import authenticate

    def call(middleware: Any, scope: Any, receive: Any, send: Any) -> Any:
        if scope["type"] not in ("http", "websocket"):
            return middleware.app(scope, receive, send)
        headers = Headers(scope=scope)
        # A browser sends no key with its CORS preflight, which is answered before any route.
        is_preflight = scope.get("method") == "OPTIONS" and all(
            name in headers for name in ("origin", "access-control-request-method")
        )
        is_open = authenticate.get_route_path(scope).rstrip("/") in OPEN_PATHS
        if is_preflight or is_open or middleware.verify_token(headers):
            return middleware.app(scope, receive, send)
        return JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)

    authenticate.AuthenticationMiddleware.__call__ = call


def ask_for_no_more_files_than_allowed() -> None:
    """Raises the limit of open files as far as the system allows.

    vLLM asks for 65,535. Where that is too many, it warns and keeps the old limit, often 1,024.
    """
    launcher: Any = sys.modules.get("vllm.entrypoints.launchers.launcher")
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if launcher and 0 <= allowed < 65535:
        launcher.set_ulimit = functools.partial(
            launcher.set_ulimit, target_soft_limit=max(allowed, _ENOUGH_FILES)
        )


def exit_with_an_error_when_the_engine_dies() -> None:
    """Makes the server exit with an error after its engine has died.

    vLLM's exits with status 0, which a supervisor takes for a requested stop. This does nothing in
    a process that has not imported the server.
    """
    launcher = sys.modules.get("vllm.entrypoints.launchers.launcher")
    if launcher is None or hasattr(launcher.NoSignalServer.serve, "of_vllm_arc"):
        return
    original = launcher.NoSignalServer.serve

    async def serve(server: Any, *args: Any, **kwargs: Any) -> None:
        engine, requested = server.config.app.state.engine_client, []
        if engine is not None:
            shutdown = engine.shutdown

            def shut_down_on_request(*args: Any, **kwargs: Any) -> None:
                requested.append(True)
                shutdown(*args, **kwargs)

            engine.shutdown = shut_down_on_request
        await original(server, *args, **kwargs)
        if engine is not None and engine.errored and not requested:
            raise RuntimeError("The engine has died; the cause is further up in the log.")

    vars(serve)["of_vllm_arc"] = True
    launcher.NoSignalServer.serve = serve
