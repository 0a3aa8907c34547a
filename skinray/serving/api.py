"""The FastAPI application of a replica."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field, FiniteFloat, StringConstraints
from pydantic_core import to_json
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from skinray.devices import describe_device
from skinray.errors import InputError
from skinray.images import TransientDecodeError
from skinray.results import Result
from skinray.serving.middleware import AuthMiddleware, HttpError, RequestLimitMiddleware
from skinray.serving.protocol import (
    DECODER_FAILURE_HEADER,
    DOCS_FILES_PATH,
    HEALTH_PATH,
    INTERVENE_PATH,
    MODEL_PATH,
    ROWS_ADDED_HEADER,
    SCORE_PATH,
)
from skinray.serving.replica import ScoringService, Upload

_MAX_IMAGES_PER_REQUEST = 64
_MAX_IDENTIFIER_LENGTH = 4096

_Identifiers = list[Annotated[str, StringConstraints(max_length=_MAX_IDENTIFIER_LENGTH)]] | None
_MANIFEST_FIELDS = ("kind", "classes", "malignant", "benign", "concepts", "image_size", "synthetic", "metrics")
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_SCORE_REQUEST_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"images": {"type": "array", "items": _BINARY_SCHEMA}}}
        },
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
    },
}
_SCORE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": Result | list[Result], "description": "The stored row, or for multipart a list of them"},
    409: {"model": Result, "description": "The uri and version have a diagnosis made from other bytes"},
    413: {"description": "The body is too large"},
    415: {"model": Result, "description": "The body is not an image in a supported format"},
    422: {"model": Result, "description": "The image is damaged or exceeds a limit"},
    503: {"description": "A temporary failure. Send the request again after `Retry-After` seconds"},
}


class ConceptValue(BaseModel):
    name: str
    value: FiniteFloat


class Intervention(BaseModel):
    """A scored image's JSON with `corrections` added. `values` may replace its `evidence`."""

    corrections: dict[str, bool] = Field(description="Whether each corrected concept is present")
    evidence: list[ConceptValue] = []
    values: dict[str, FiniteFloat] = {}
    model_id: str | None = Field(None, description="If given, it must be the id of the model that is being served")


def build_api(service: ScoringService, token_digest: str | None) -> FastAPI:
    """Return the HTTP interface to `service`, which requires the token with the digest `token_digest`, if any."""

    @asynccontextmanager
    async def run_maintenance(_: FastAPI) -> AsyncIterator[None]:
        maintenance_task = asyncio.create_task(service.run_maintenance_loop())
        yield
        maintenance_task.cancel()

    # FastAPI's own OpenAPI page makes the browser fetch scripts from other sites.
    api: FastAPI = FastAPIOffline(
        title="skinray",
        summary="Explainable skin-lesion scoring. Not a certified medical device.",
        lifespan=run_maintenance,
        static_url=DOCS_FILES_PATH,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    # The proxy applies these too, unless Serve was started without skinray's proxy hook.
    api.add_middleware(RequestLimitMiddleware)
    api.add_middleware(AuthMiddleware, token_digest=token_digest)

    @api.exception_handler(HTTPException)
    async def render_http_error(_: Request, error: HTTPException) -> Response:
        return HttpError(error.status_code, error.detail, error.headers).to_response()

    @api.exception_handler(RequestValidationError)
    async def render_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        return HttpError(422, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}").to_response()

    # A route's `name` determines its OpenAPI operation id, which generated clients depend on.
    @api.post(SCORE_PATH, name="score", responses=_SCORE_RESPONSES, openapi_extra={"requestBody": _SCORE_REQUEST_BODY})
    async def score_images(
        request: Request,
        uri: Annotated[_Identifiers, Query(description="A name to record, one per image. It is never opened")] = None,
        version: Annotated[_Identifiers, Query(description="A version to record, one per image")] = None,
    ) -> Response:
        """Score one image, sent as the body, or several, sent as multipart files."""
        is_multipart = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
        identifiers = {"uri": uri or [], "version": version or []}
        bodies = await _read_form(request, identifiers) if is_multipart else [await request.body()]
        try:
            responses = await service.score_uploads(_build_uploads(bodies, identifiers))
        except TransientDecodeError as error:
            raise HttpError(503, str(error), {DECODER_FAILURE_HEADER: type(error).__name__}) from error
        except (OSError, InputError) as error:
            raise HttpError(503, f"the row could not be stored: {error}") from error

        headers = {ROWS_ADDED_HEADER: str(sum(response.is_added for response in responses))}
        if not is_multipart:
            return Response(to_json(responses[0].result), responses[0].status_code, headers, "application/json")
        status_code = 409 if any(response.status_code == 409 for response in responses) else 200
        results = [response.result for response in responses]
        return Response(to_json(results), status_code, headers, "application/json")

    @api.post(INTERVENE_PATH, name="intervene")
    def correct_concepts(request: Intervention) -> Response:
        """Return the diagnosis and explanation of a MICA result with some concepts corrected. Nothing is stored."""
        model = service.model
        if request.model_id not in (None, model.manifest.id):
            raise HttpError(409, f"the result is from another model: {model.manifest.id} is being served")
        values = {concept.name: concept.value for concept in request.evidence} | request.values
        try:
            prediction = model.scorer.intervene(values, request.corrections)
        except InputError as error:
            raise HttpError(422, str(error)) from error
        return Response(to_json({"model_id": model.manifest.id, **prediction}), media_type="application/json")

    @api.get(MODEL_PATH)
    async def describe_model() -> Response:
        """Return the model that is being served, its device and the location of its rows."""
        model = service.model
        metadata = {name: getattr(model.manifest, name) for name in _MANIFEST_FIELDS} | {
            "model_id": model.manifest.id,
            "device": describe_device(model.scorer.device),
            "results": model.writer.uri,
            "results_id": model.writer.id,
        }
        return Response(to_json(metadata, inf_nan_mode="null"), media_type="application/json")

    @api.get(HEALTH_PATH, name="health")
    async def get_health() -> dict[str, str]:
        """Return 200 while a replica has its model loaded."""
        return {"status": "ok"}

    return api


async def _read_form(request: Request, identifiers: dict[str, list[str]]) -> list[bytes]:
    """Return the files of a multipart `request`, and append its `uri` and `version` fields to `identifiers`."""
    bodies = []
    async with request.form(
        max_files=_MAX_IMAGES_PER_REQUEST,
        max_fields=len(identifiers) * _MAX_IMAGES_PER_REQUEST,
        max_part_size=_MAX_IDENTIFIER_LENGTH,
    ) as form:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile):
                bodies.append(await value.read())
            elif name in identifiers:
                # A form may declare any charset, and some decode to lone surrogates, which Parquet cannot store.
                identifiers[name].append(value.encode(errors="backslashreplace").decode())
            else:
                raise HttpError(
                    400, "a form may have only image files (with file names) and `uri` and `version` fields"
                )
    if not bodies:
        raise HttpError(400, "the form has no file")
    return bodies


def _build_uploads(bodies: list[bytes], identifiers: dict[str, list[str]]) -> list[Upload]:
    """Pair each of `bodies` with its `uri` and `version` in `identifiers`, each of which has one per body or none."""
    for name, values in identifiers.items():
        if values and len(values) != len(bodies):
            raise HttpError(400, f"send one `{name}` per image, or none: got {len(values)} for {len(bodies)} images")
    defaults = [None] * len(bodies)
    return list(map(Upload, bodies, identifiers["uri"] or defaults, identifiers["version"] or defaults))
