"""The ML backend. Label Studio calls /health, then /setup with a project's labelling config, then /predict."""

import asyncio
import hashlib
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring
from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException

from frcnn import terminal
from frcnn.datasets.formats.label_studio import results
from frcnn.errors import UserError
from frcnn.inference.prediction import Prediction
from frcnn.serving.model import ServedModel, warn_once
from frcnn.serving.schemas import Draft, Drafts, PredictRequest, Setup, SetupRequest, Task
from frcnn.serving.studio_client import StudioClient

_LONGEST_ANSWER = 50  # seconds: half of what Label Studio waits


class Project(NamedTuple):
    """What a labelling config says."""

    image_tag: str
    image_field: str  # of a task's data
    labels: dict[str, tuple[str, str]]  # for each class of ours that it has: the control's name, and the label


def routes(model: ServedModel, studio: StudioClient | None) -> APIRouter:
    router = APIRouter(tags=["Label Studio"])
    options = model.options(agnostic_nms=model.settings.agnostic_nms is not False)  # a draft has one box an object

    def accept(config: str) -> tuple[StudioClient, Project, Setup]:
        try:
            if studio is None:
                raise UserError(
                    "no Label Studio is named.\nServe with label_studio_url=http://localhost:8080, or yours."
                )
            project = read_project(config, model.default_classes)
        except UserError as error:  # Label Studio shows only the status, and refers to this terminal
            terminal.warn(f"Label Studio is refused: {error}")
            raise
        if missing := [name for name in model.default_classes if name not in project.labels]:
            warn_once(f"the Label Studio project has no label for {', '.join(missing)}, so those boxes are left out.")
        # Label Studio asks again for a task only when the version has changed.
        causes = (model.digest, model.settings.model_changes, options.thresholds.tolist(), options[1:], project)
        version = f"frcnn-{hashlib.sha256(repr(causes).encode()).hexdigest()[:8]}"
        return studio, project, Setup(model_version=version, missing_labels=missing)

    @router.post("/setup")
    async def setup(body: SetupRequest) -> Setup:
        """Checks a project's labelling config against the model's classes."""
        return accept(body.label_config)[2]

    @router.post("/predict")
    async def predict(body: PredictRequest, request: Request) -> Drafts:
        """A prediction for each task; or for the first alone, if all would take too long."""
        client, project, setup = accept(body.label_config)
        drafts, started = Drafts(results=[], errors=[]), time.monotonic()
        for done, task in enumerate(body.tasks):
            # Given one result for several tasks, Label Studio asks for them one by one.
            if done and (time.monotonic() - started) / done * len(body.tasks) > _LONGEST_ANSWER:
                return Drafts(results=drafts.results[:1], errors=[])
            try:
                content = await asyncio.to_thread(client.image, _image_link(task, project))
                found, pixels = await model.detect(content, options, request)
                drafts.results.append(_draft(found, pixels.shape[2], pixels.shape[1], project, setup.model_version))
            except (UserError, HTTPException) as error:
                cause = error.detail if isinstance(error, HTTPException) else str(error).replace("\n", " ")
                drafts.errors.append(terminal.printable(f"Task {task.id} gets no boxes: {cause}"))
                drafts.results.append([])  # an empty prediction would be stored, and the task never asked for again
        if drafts.errors:
            terminal.warn(causes := terminal.first_few(drafts.errors))
            if len(drafts.errors) == len(body.tasks):
                raise UserError(causes)
        return drafts

    return router


def read_project(config: str, classes: Sequence[str]) -> Project:
    """Of several images, the first that has boxes drawn on it."""
    try:
        view = fromstring(config)
    except (ParseError, ValueError) as error:
        raise UserError(f"the labelling config is not valid XML ({error}).\nCorrect it in the project.") from None
    for image in view.iter("Image"):
        tag, value = image.get("name", ""), image.get("value", "")
        controls = [each for each in view.iter("RectangleLabels") if tag in each.get("toName", "").split(",")]
        if controls and value.startswith("$"):
            break
    else:
        raise UserError(
            'the labelling config has no <RectangleLabels> on an <Image value="$...">.\n'
            "Start from the template Object Detection with Bounding Boxes."
        )
    exact = dict(reversed([pair for control in controls for pair in _labels(control)]))  # the first of a name wins
    folded = {name.casefold(): label for name, label in exact.items() if name not in classes}
    labels = {name: label for name in classes if (label := exact.get(name) or folded.get(name.casefold()))}
    if not labels:
        raise UserError(
            f"the project has a label for none of the model's classes: {terminal.first_few(classes, 20)}.\n"
            'Add them, or name them in its labels, as in <Label value="Vehicle" predicted_values="car,bus"/>.'
        )
    return Project(tag, value[1:], labels)


def _labels(control: Element) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each name that means a label, with the control and the label as a result gives them."""
    for label in control.iter("Label"):
        if stored := label.get("alias") or label.get("value"):
            for name in (label.get("value", ""), stored, *label.get("predicted_values", "").split(",")):
                yield name.strip(), (control.get("name", ""), stored)


def _image_link(task: Task, project: Project) -> str:
    if not isinstance(link := task.data.get(project.image_field), str):
        raise UserError(f"its data has no link to an image under {project.image_field!r}.\nCheck the labelling config.")
    return link


def _draft(found: Prediction, width: int, height: int, project: Project, version: str) -> Draft:
    kept = found.filter(classes=project.labels)
    scores, labels = kept.scores.tolist(), [project.labels[name] for name in kept.names]
    names = [label for _, label in labels]
    regions = results(
        kept.boxes.tolist(), names, scores, width=width, height=height, from_name="", to_name=project.image_tag
    )
    result = [region | {"from_name": control} for region, (control, _) in zip(regions, labels, strict=True)]
    return Draft(model_version=version, score=fmean(scores or [0]), result=result)
