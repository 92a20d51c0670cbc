"""What the API takes and answers. These classes are its OpenAPI description."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field


class DetectQuery(BaseModel, extra="forbid"):
    threshold: Annotated[float, Field(ge=0, le=1)] | Literal["per_class"] | None = Field(
        None, description="The lowest score to keep, or per_class for each class's best in validation."
    )
    classes: list[str] = Field([], description="The classes to keep: repeat the key, or put commas between them.")
    tile: int | None = Field(None, ge=0, description="Search in squares of this many pixels, from 32; 0 for none.")
    preview: bool = Field(False, description="Also answer with the upright image, as a JPEG in a data URI.")


class Detection(BaseModel):
    label: str
    score: float
    box: list[float] = Field(min_length=4, max_length=4, description="x1, y1, x2, y2 in the upright image's pixels.")


class Detections(BaseModel):
    """A line of the predictions.jsonl that `frcnn predict` writes."""

    source: str | None = Field(description="The name of the uploaded file.")
    frame: None
    time: None
    width: int
    height: int
    detections: list[Detection]
    preview: str | None = None


class ModelInfo(BaseModel):
    name: str
    classes: list[str]
    colors: list[str] = Field(description="Of each class, in drawings and reports.")
    threshold: float | dict[str, float] = Field(description="Used where a request gives none.")
    class_thresholds: dict[str, float] | None = Field(description="What threshold=per_class stands for.")
    default_classes: list[str] = Field(description="Kept where a request names none.")
    tile: int | None
    max_detections: int
    validation: dict[str, float | None] | None
    limits: dict[str, int]


class Health(BaseModel):
    status: Literal["UP"] = "UP"


class Refusal(BaseModel):
    detail: str = Field(description="The cause and the remedy.")


class SetupRequest(BaseModel):
    """Label Studio also sends its address and a token. Neither is used, since any caller could send those."""

    label_config: str = Field(alias="schema")


class Setup(BaseModel):
    model_version: str
    missing_labels: list[str] = Field(description="The model's classes that the project has no label for.")


class Task(BaseModel):
    id: int | None = None
    data: dict[str, Any]


class PredictRequest(BaseModel):
    tasks: list[Task]
    label_config: str


class Draft(BaseModel):
    model_version: str
    score: float = Field(description="The mean of its boxes' scores.")
    result: list[dict[str, Any]]


class Drafts(BaseModel):
    results: list[Draft | Annotated[list[None], Field(max_length=0)]] = Field(
        description="For each task its prediction, or an empty list if it failed."
    )
    errors: list[str]
