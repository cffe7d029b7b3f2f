"""The routes that --enable-control adds."""

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Literal, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Query, Request

from loopserve.async_llm import PauseMode
from loopserve.errors import CheckpointError
from loopserve.server.access import refuse_web_pages
from loopserve.server.bodies import Body
from loopserve.server.intake import QUICK_TO_PARSE
from loopserve.server.quotas import Reservation
from loopserve.server.responses import ApiError, Json
from loopserve.server.service import Service

T = TypeVar("T")


class UpdateBody(Body):
    ignored = frozenset({"torch_empty_cache", "recapture_cuda_graph", "token_step"})
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "load_format": ("auto", "safetensors"),
        "flush_cache": (True,),
        "is_async": (False,),
        "keep_pause": (False, True),  # an update neither starts a pause nor ends one
    }

    model_path: str
    abort_all_requests: bool = False
    keep_kv: bool = False


class PrimeUpdateBody(Body):
    """What prime-rl sends."""

    ignored = frozenset({"weight_version", "skip_prefix_cache_reset"})  # the engine counts versions, and owns its cache
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {"update_info": ()}
    hints: ClassVar = {"update_info": ": weights cannot come over NCCL, so save them and send weight_dir"}

    weight_dir: str
    keep_kv: bool = False


def add_control_routes(app: FastAPI, service: Service) -> None:
    llm = service.llm
    if not service.settings.enable_control:

        @app.post("/update_weights", include_in_schema=False)
        async def refuse_update() -> None:
            """After a 404, some releases of prime-rl train on, with rollouts from the old weights."""
            raise ApiError(403, "to update weights, start the server with --enable-control and --weights-root")

        return

    async def read_body(request: Request, parse: Callable[[bytes], T]) -> T:
        with Reservation() as reservation:
            async with service.intake.receive(request, reservation) as received:
                return await received.run(partial(parse, received.data), QUICK_TO_PARSE)

    async def refuse_unknown_options(request: Request) -> None:
        """A misspelt `mode=keep` would abort every request, and options in a body would not be read."""
        options = {field.alias for field in request.scope["route"].dependant.query_params}
        if unknown := request.query_params.keys() - options:
            name = min(unknown)
            raise ApiError(400, f"the parameter {reprlib.repr(name)} is not supported", name, "unsupported_parameter")
        if options and await read_body(request, bytes.strip) not in (b"", b"{}"):
            raise ApiError(400, "this route takes its options in the query string, and no body")

    router = APIRouter(dependencies=[Depends(refuse_web_pages), Depends(refuse_unknown_options)])

    @router.post("/sleep")
    async def sleep(
        level: Annotated[int, Query(ge=0, le=2)] = 1, mode: PauseMode = "abort", reset_connector: bool = True
    ) -> Json:
        await llm.sleep(level, mode, reset_connector=reset_connector)
        return await is_sleeping() | {"status": "sleeping", "level": level}

    @router.post("/suspend")
    async def suspend(
        mode: Literal["persist", "offload", "recompute"] = "offload",
        weights: Literal["keep", "offload", "discard"] | None = None,
        keep_graphs: bool = True,
    ) -> Json:
        await llm.suspend(mode, weights=weights, keep_graphs=keep_graphs)
        return await is_sleeping()

    @router.post("/wake_up")
    async def wake_up(
        tags: Annotated[list[Literal["weights", "kv_cache", "scheduling"]] | None, Query()] = None,
    ) -> Json:
        is_awake = await llm.wake_up(tags or None)
        return {"is_sleeping": not is_awake, "status": "awake" if is_awake else "sleeping", "tags": tags or None}

    @router.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": await llm.is_sleeping()}

    @router.post("/pause")
    async def pause(
        mode: PauseMode = "abort", clear_cache: bool = True, wait_for_inflight_requests: bool = False
    ) -> Json:
        if wait_for_inflight_requests:
            if mode == "keep":
                raise ApiError(400, "wait_for_inflight_requests means mode=wait, and so excludes mode=keep", "mode")
            mode = "wait"
        await llm.pause_generation(mode=mode, clear_cache=clear_cache)
        return {"status": "paused"}

    @router.post("/resume")
    async def resume() -> Json:
        await llm.resume_generation()
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused() -> Json:
        return {"is_paused": await llm.is_paused()}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(reset_running_requests: bool = False, reset_external: bool = False) -> Json:
        """There is no external cache to reset."""
        if reset_running_requests:
            message = "reset_running_requests is not supported: /suspend?mode=recompute drops their KV"
            raise ApiError(400, message, "reset_running_requests", "unsupported_value")
        await llm.reset_prefix_cache()
        return {"success": True}

    @router.post("/update_weights_from_disk", openapi_extra=UpdateBody.openapi())
    async def update_weights_from_disk(request: Request) -> Json:
        body = await read_body(request, UpdateBody.parse)
        return await update("model_path", body.model_path, body.keep_kv, "abort" if body.abort_all_requests else "keep")

    @router.post("/update_weights", openapi_extra=PrimeUpdateBody.openapi())
    async def update_weights(request: Request) -> Json:
        """As in prime-rl's own server, a relative path starts at the working folder."""
        body = await read_body(request, PrimeUpdateBody.parse)
        return await update("weight_dir", str(Path(body.weight_dir).absolute()), body.keep_kv, "keep")

    async def update(field: str, name: str, keep_kv: bool, mode: PauseMode) -> Json:
        folder = _folder_below(service.settings.weights_root, name, field)
        try:
            await llm.update_weights(folder, keep_kv=keep_kv, mode=mode)
        except CheckpointError as error:
            raise ApiError(400, str(error), field) from None
        version, complete = llm.stats().weight_version, llm.engine.weights_complete
        message = "the weights are updated" if complete else "these weights are written, but others are still missing"
        return {"success": True, "message": message, "weight_version": version, "weights_complete": complete}

    app.include_router(router)


def _folder_below(root: Path | None, name: str, field: str) -> Path:
    """Resolve `name`, and refuse it if the folder or a link in it leads out of `root`."""
    if root is None:
        raise ApiError(403, "no folder may be read: start the server with --weights-root", field)
    try:
        root = root.resolve()
        folder = (root / name).resolve()
        if folder.is_relative_to(root) and all(path.resolve().is_relative_to(root) for path in folder.iterdir()):
            return folder
    except (OSError, ValueError, RuntimeError):
        raise ApiError(400, f"{field} is not a folder that can be read: {reprlib.repr(name)}", field) from None
    raise ApiError(403, f"{field}, or a link in it, leads out of --weights-root", field)
