"""The routes, and failures as answers in words."""

import asyncio
import base64
import importlib.metadata
import importlib.resources
import io
import json
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from PIL import Image
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from torch import Tensor

from frcnn import terminal
from frcnn.errors import UserError, first_line
from frcnn.inference.outputs import prediction_line
from frcnn.reporting.drawing import class_colour
from frcnn.reporting.pages import page_from
from frcnn.serving import label_studio, limits
from frcnn.serving.guard import Guard
from frcnn.serving.model import ServedModel
from frcnn.serving.schemas import Detections, DetectQuery, Health, ModelInfo, Refusal
from frcnn.serving.studio_client import StudioClient

_PREVIEW_SIZE = (4096, 4096)  # the largest canvas of a phone's browser
_HOW_TO_SEND = "Send one file as the form field image or as the body, as in: curl -F image=@photo.jpg"
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"image": _FILE}, "required": ["image"], "additionalProperties": False}
_UPLOAD = {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}}


def create_app(model: ServedModel, *, token: str | None, studio: StudioClient | None) -> FastAPI:
    app = FastAPI(
        title="frcnn",
        version=importlib.metadata.version("frcnn"),
        docs_url=None,  # both pages load their scripts from another site
        redoc_url=None,
        responses={status: {"model": Refusal} for status in ("4XX", "5XX")},
    )
    app.add_middleware(Guard, token=token)
    for kind in (UserError, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    files = importlib.resources.files("frcnn.serving")
    html, script = page_from((files / "page.html").read_text("utf-8"), title="Detect objects"), files / "page.js"

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html)

    @app.get("/page.js", include_in_schema=False)
    async def page_script() -> Response:
        return Response(script.read_bytes(), media_type="text/javascript")

    @app.get("/health")
    async def health() -> Health:
        """Answers at once, also while the model is busy."""
        return Health()

    @app.get("/model")
    async def model_info() -> ModelInfo:
        """The classes, thresholds and validation figures, and the limits of a request."""
        return _model_info(model)

    @app.post(
        "/detect", response_model=Detections, openapi_extra={"requestBody": {"required": True, "content": _UPLOAD}}
    )
    async def detect(request: Request, query: Annotated[DetectQuery, Query()]) -> Response:
        """The objects in one image, best score first."""
        known = model.detector.classes
        classes = [name for text in query.classes for name in ([text] if text in known else text.split(","))]
        options = model.options(threshold=query.threshold, classes=classes or None, tile=query.tile)
        name, content = await _upload(request)
        found, pixels = await model.detect(content, options, request)
        line = prediction_line(found, pixels.shape[2], pixels.shape[1]) | {"source": name}
        if query.preview:
            line["preview"] = await asyncio.to_thread(_preview, pixels)
        return _json(line)

    app.include_router(label_studio.routes(model, studio))
    return app


def _model_info(model: ServedModel) -> ModelInfo:
    card, options = model.detector.card, model.default_options
    return ModelInfo(
        name=model.name,
        classes=list(card.classes),
        colors=[class_colour(label) for label in range(len(card.classes))],
        threshold=card.chosen_threshold(model.settings.threshold),
        class_thresholds=card.class_thresholds,
        default_classes=model.default_classes,
        tile=options.tile or None,
        max_detections=card.max_detections,
        validation=card.validation,
        limits={
            "bytes": limits.MAX_BYTES,
            "pixels": limits.MAX_PIXELS,
            "tiles": limits.MAX_TILES,
            "requests": limits.MAX_REQUESTS,
        },
    )


async def _upload(request: Request) -> tuple[str | None, bytes]:
    """The file's name, if it has one, and its content."""
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        if content := await request.body():
            return None, content
        raise UserError(f"The request has no image. {_HOW_TO_SEND}")
    async with request.form() as form:
        match form.multi_items():
            case [("image", UploadFile() as file)]:
                return file.filename, await file.read()
            case fields:
                parts = [
                    f"{'the file' if isinstance(value, UploadFile) else 'the text'} {key!r}" for key, value in fields
                ]
                has = terminal.first_few(parts) or "nothing"
                raise UserError(f"The form has {has}. Options go in the query. {_HOW_TO_SEND}")


def _preview(pixels: Tensor) -> str:
    """What the model saw. A browser shows no TIFF or HEIC file, and does not turn every format upright."""
    image, encoded = Image.fromarray(pixels.permute(1, 2, 0).numpy()), io.BytesIO()
    image.thumbnail(_PREVIEW_SIZE)
    image.save(encoded, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


async def _explain(request: Request, error: Exception) -> Response:
    status, detail = 422, str(error).replace("\n", " ")
    if isinstance(error, RequestValidationError):
        faults = [f"{'.'.join(map(str, fault['loc'][:2]))}: {fault['msg']}" for fault in error.errors()]
        detail = f"{terminal.first_few(faults)}. /openapi.json describes the requests."
    elif not isinstance(error, UserError | ClientDisconnect):  # uvicorn prints its traceback
        status, detail = 500, f"The server failed ({first_line(error)}). Its terminal has the details."
    return _json({"detail": detail}, status)


def _json(content: Any, status: int = 200) -> Response:
    """In ASCII, as `frcnn predict` writes it, so that any text of a caller's can be encoded."""
    return Response(json.dumps(content), status, media_type="application/json")
