"""Every key of every command, with its type, its range and its kind. The defaults are in conf/.

A key without a kind has its section's, or else IDENTITY. A type is that of the value once `auto` has been derived.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

from frcnn.config.dotted import Config, updated
from frcnn.config.rules import (
    AUTO,
    BATCHES,
    BETAS,
    CLASSES,
    CODE,
    CODES,
    COUNT,
    DEVICES,
    DURATION,
    ENCODING,
    FLAG,
    FRACTION,
    LOGGERS,
    NO_LIMIT,
    NONE,
    NULL,
    NUMBER,
    PATH,
    PATHS,
    POSITIVE,
    PRECISION,
    RANGE,
    SECTION,
    SOME_BATCHES,
    TEXT,
    THRESHOLD,
    TIME_UNITS,
    Rule,
    list_of,
    number,
    one_of,
    refused,
    whole,
)

LABEL_FORMAT = one_of("coco", "voc", "yolo", "labelstudio", "labelme")
SPLIT = one_of("train", "val", "test")
TILE, TILE_OVERLAP = whole(32) | NONE | NULL, number(0, 0.9) | NULL
Paths = str | list[str] | None
Threshold = float | str | Config | None
_IN_CONF: Any = object()


class Kind(Enum):
    """A key's part in finding and resuming a run."""

    IDENTITY = auto()  # tells one run from another; a change on resume is shown and applied
    FIXED = auto()  # likewise, but a change on resume is refused
    LENGTH = auto()  # compared by ckpt_path=auto only; a change extends the run
    PLACEMENT = auto()  # never compared, and changes freely
    COMMAND = auto()  # says nothing about the run, only about this command


class Section:
    """Typed, read-only access to `plain`: the nested dict that Hydra composes and that a checkpoint stores."""

    def __init__(self, plain: Config) -> None:
        self.plain = plain

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.plain})"

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys set."""
        return type(self)(updated(self.plain, changes))


@dataclass
class Key:
    rule: Rule | None  # None for a section that is always there
    kind: Kind | None  # None for that of its section
    default: Any = _IN_CONF
    section: type[Section] | None = None

    @property
    def is_optional(self) -> bool:
        return self.default is not _IN_CONF

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, settings: Section | None, owner: type) -> Any:
        if settings is None:
            return self
        value = settings.plain.get(self._name, self.default) if self.is_optional else settings.plain[self._name]
        return self.section(value) if self.section and value is not None else value


def key(rule: Rule, kind: Kind | None = None, *, default: Any = _IN_CONF) -> Any:
    """Only a key that conf/ does not list has its default here."""
    return Key(rule, kind, default)


def section(keys: type[Section], kind: Kind | None = None, *, or_null: bool = False) -> Any:
    return Key(SECTION | NULL if or_null else None, kind, section=keys)


class Data(Section):
    root: Paths = key(PATHS)
    train: Paths = key(PATHS)
    val: Paths = key(PATHS)
    test: Paths = key(PATHS)
    images: Paths = key(PATHS)
    format: str = key(TEXT)  # checked against the table of formats, which takes too long to import here
    classes: Any = key(CLASSES)
    val_fraction: float = key(number(0, 1, strictly=True))
    holdout: str = key(one_of("scenes", "images"))
    unlabelled: str = key(one_of("auto", "background", "skip", "beside"))
    box_format: str = key(one_of("auto", "xyxy", "xywh", "cxcywh"))
    yolo_rows: str = key(one_of("auto", "box", "polygon", "score_first"))
    voc_origin: int | str = key(whole(0, 1) | AUTO)
    iscrowd: str = key(one_of("auto", "crowd", "object"))
    boxes_drawn_on: str = key(one_of("auto", "upright", "stored"))
    class_field: str = key(TEXT)
    encoding: str = key(AUTO | ENCODING)
    duplicate_boxes: str = key(one_of("drop", "keep"))
    size_mismatch: str = key(one_of("stop", "scale", "keep"))
    pixel_range: str | list[float] = key(one_of("auto", "full") | RANGE)
    skip_bad_images: bool = key(FLAG)
    download: str | None = key(TEXT | NULL)
    tile: int | None = key(whole(32) | AUTO | NULL, Kind.FIXED)
    batch_size: int = key(COUNT)
    num_workers: int | str = key(whole(0) | AUTO, Kind.PLACEMENT)
    worker_timeout: float = key(POSITIVE, Kind.PLACEMENT)


class Augment(Section):
    flip: float = key(FRACTION)
    vertical_flip: float = key(FRACTION)
    min_sizes: list[int] = key(list_of(whole(32), at_least=0))
    zoom: float = key(number(1))
    shift: float = key(FRACTION)
    colour: float = key(FRACTION)
    rotation: float = key(number(0, 180))
    mosaic: float = key(FRACTION)


class TrainData(Data):
    augment: Augment = section(Augment)
    transforms: Any = key(CODES | NULL, default=None)


class ViT(Section):
    name: str = key(TEXT)
    file: str | None = key(PATH | NULL)
    cell: int = key(whole(4, 64) | AUTO)
    width: int = key(whole(4))
    detail_stride: int = key(COUNT)
    trainable_blocks: int = key(whole(0))
    pretrained_heads: bool = key(FLAG)


class FPN(Section):
    channels: int = key(COUNT)
    norm: bool = key(FLAG)


class RPN(Section):
    convs: int = key(COUNT)
    channels: int | None = key(COUNT | NULL)
    background_iou: float = key(FRACTION)
    object_iou: float = key(FRACTION)
    samples: int = key(COUNT)
    object_fraction: float = key(FRACTION)
    train_before_nms: int = key(COUNT)
    train_proposals: int = key(COUNT)
    test_before_nms: int = key(COUNT)
    test_proposals: int = key(COUNT)
    nms_iou: float = key(FRACTION)
    score_floor: float = key(FRACTION)


class RoI(Section):
    pooling: str = key(one_of("align", "pool"))
    size: int = key(COUNT)
    sampling_ratio: int = key(whole(0))
    head: str = key(one_of("mlp", "conv", "backbone"))
    width: int = key(COUNT)
    class_agnostic: bool = key(FLAG)
    object_iou: float = key(FRACTION)
    samples: int = key(COUNT)
    object_fraction: float = key(FRACTION)
    box_beta: float = key(number(0))
    context: float = key(number(1, 4))
    jittered_objects: int = key(whole(0))


class Edges(Section):
    width: int = key(COUNT)
    samples: int = key(COUNT)


class Detection(Section):
    """The model's keys that can change after training."""

    max_detections: int = key(COUNT)
    score_floor: float = key(FRACTION)
    nms_iou: float = key(FRACTION)
    test_flip: bool = key(FLAG)


class Model(Detection):
    max_detections: int = key(COUNT | AUTO)
    name: str = key(TEXT)
    backbone: str | Config = key(TEXT | CODE)
    pretrained: bool | str = key(FLAG | PATH)
    frozen_stages: int = key(whole(0) | AUTO)
    frozen_norm: bool = key(FLAG)
    tuned: bool = key(FLAG, Kind.PLACEMENT)
    branch: str = key(one_of("pytorch-1.0", "master"))  # only the presets of faster-rcnn.pytorch have it
    min_size: int = key(whole(32) | AUTO)
    max_size: int = key(whole(32) | AUTO)
    strides: list[int] = key(list_of(COUNT) | AUTO)
    anchor_sizes: list[list[float]] = key(list_of(list_of(POSITIVE)) | AUTO)
    anchor_ratios: list[float] = key(list_of(POSITIVE) | AUTO)
    refine: bool = key(FLAG)
    vit: ViT | None = section(ViT, or_null=True)
    fpn: FPN | None = section(FPN, or_null=True)
    rpn: RPN = section(RPN)
    roi: RoI = section(RoI)
    edges: Edges | None = section(Edges, or_null=True)


class Optim(Section):
    name: str = key(one_of("sgd", "adamw", "muon"), Kind.FIXED)
    lr: float = key(POSITIVE)
    backbone_lr_factor: float = key(number(0))
    heads_lr_factor: float = key(number(0))
    vit_lr: float = key(POSITIVE)
    vit_layer_decay: float = key(FRACTION)
    bias_lr_factor: float = key(number(0))
    weight_decay: float = key(number(0))
    decay_biases: bool = key(FLAG)
    warmup_steps: int = key(whole(0))
    schedule: str = key(one_of("cosine", "trapezoid", "step"))
    milestones: list[float] = key(list_of(POSITIVE, at_least=0))
    gamma: float = key(number(0))

    # The optimisers' own arguments. None leaves each its default.
    momentum: float | None = key(FRACTION, default=None)
    dampening: float | None = key(FRACTION | NULL, default=None)
    nesterov: bool | None = key(FLAG | NULL, default=None)
    betas: list[float] | None = key(BETAS | NULL, default=None)
    eps: float | None = key(POSITIVE | NULL, default=None)
    amsgrad: bool | None = key(FLAG | NULL, default=None)


class Device(Section):
    accelerator: str = key(one_of("auto", "cpu", "gpu", "cuda", "mps"), Kind.PLACEMENT)


class Trainer(Device):
    devices: int | list[int] = key(DEVICES, Kind.PLACEMENT)
    num_nodes: int = key(COUNT, Kind.PLACEMENT)
    strategy: str = key(
        one_of("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true"), Kind.PLACEMENT
    )
    precision: str = key(PRECISION | AUTO, Kind.PLACEMENT)
    static_shapes: bool | str = key(FLAG | AUTO, Kind.PLACEMENT)
    max_epochs: int | None = key(COUNT | AUTO | NULL | NO_LIMIT, Kind.LENGTH)
    max_steps: int | None = key(COUNT | NULL | NO_LIMIT, Kind.LENGTH)
    budget: str | None = key(DURATION | NULL, Kind.LENGTH)
    max_time: Any = key(TEXT | number(0) | TIME_UNITS | NULL, Kind.PLACEMENT)
    accumulate_grad_batches: int = key(COUNT)
    gradient_clip_val: float | None = key(number(0) | NULL)
    check_val_every_n_epoch: int | str | None = key(COUNT | AUTO | NULL)
    limit_train_batches: int | float | None = key(SOME_BATCHES | NULL)
    limit_val_batches: int | float | None = key(BATCHES | NULL)
    log_every_n_steps: int = key(COUNT, Kind.PLACEMENT)
    fast_dev_run: bool | int = key(FLAG | whole(0), Kind.FIXED)

    # Lightning's rarer arguments that leave our guarantees whole
    min_epochs: int | None = key(whole(0) | NULL, default=None)
    min_steps: int | None = key(whole(0) | NULL, default=None)
    val_check_interval: int | float | None = key(SOME_BATCHES | NULL, default=None)
    gradient_clip_algorithm: str | None = key(one_of("norm", "value") | NULL, default=None)
    sync_batchnorm: bool = key(FLAG, default=False)
    benchmark: bool | None = key(FLAG | NULL, Kind.PLACEMENT, default=None)
    deterministic: bool | str | None = key(FLAG | one_of("warn") | NULL, Kind.PLACEMENT, default=None)
    detect_anomaly: bool = key(FLAG, Kind.PLACEMENT, default=False)
    profiler: str | None = key(one_of("simple", "advanced", "pytorch") | NULL, Kind.PLACEMENT, default=None)
    logger: bool | None = key(FLAG | NULL, Kind.PLACEMENT, default=None)
    logger_timeout: float = key(number(0, strictly=True), Kind.PLACEMENT, default=5)  # ours, in seconds
    enable_checkpointing: bool = key(FLAG, Kind.PLACEMENT, default=True)
    enable_progress_bar: bool = key(FLAG, Kind.PLACEMENT, default=True)
    enable_model_summary: bool = key(FLAG, Kind.PLACEMENT, default=False)

    # And those that do not
    callbacks: None = key(refused("Use callbacks.NAME._target_=CLASS: see docs/extending.md."), default=None)
    plugins: None = key(refused("Use trainer.precision and trainer.strategy."), default=None)
    default_root_dir: None = key(refused("Use runs_dir or run_dir."), default=None)
    overfit_batches: None = key(
        refused("Use trainer.limit_train_batches, or a small dataset as both data.train and data.val."), default=None
    )
    num_sanity_val_steps: None = key(refused("trainer.fast_dev_run=true tries a step and a validation."), default=None)
    use_distributed_sampler: None = key(
        refused("Leave it out: our sampler shares batches between ranks."), default=None
    )
    reload_dataloaders_every_n_epochs: None = key(refused("Leave it out: each epoch is shuffled anew."), default=None)
    barebones: None = key(refused("Leave it out."), default=None)


class Checkpointing(Section):
    every_n_steps: int | None = key(whole(0) | NULL, Kind.PLACEMENT)
    every_minutes: float | None = key(number(0) | NULL, Kind.PLACEMENT)
    monitor: str = key(
        one_of(
            *("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large"),
            *("AR1", "AR10", "AR100", "AR_small", "AR_medium", "AR_large", "VOC07_mAP", "VOC_mAP", "val_loss"),
        )
    )
    prefer_last: bool = key(FLAG)


class Derive(Section):
    size_limit: int = key(whole(32))
    epochs_factor: float = key(POSITIVE)


class Cache(Section):
    dir: str | None = key(PATH | NULL)
    max_gb: float = key(number(0))


class EMA(Section):
    decay: float | None = key(number(0, 1, strictly=True) | NULL)


class EarlyStopping(Section):
    patience: int | None = key(COUNT | NULL)


class Validation(Section):
    loss: bool = key(FLAG)


class Choices(Section):
    """The option of each config group that has a kind of its own."""

    model: str = key(TEXT, Kind.FIXED)
    optim: str = key(TEXT, Kind.FIXED)
    experiment: str | None = key(TEXT | NULL, Kind.FIXED)
    trainer: str = key(TEXT, Kind.PLACEMENT)


class Writes(Section):
    overwrite: bool = key(FLAG, Kind.COMMAND)


class FindsRun(Writes):
    ckpt_path: str | None = key(PATH | NULL, Kind.COMMAND)
    runs_dir: str = key(PATH, Kind.COMMAND)
    run_dir: str | None = key(PATH | NULL, Kind.COMMAND)


class WritesOut(Writes):
    out: str | None = key(PATH)


class TrainSettings(FindsRun):
    seed: int = key(whole(0, 2**32 - 1))
    weights: str | None = key(PATH | NULL, Kind.FIXED)
    data: TrainData = section(TrainData)
    model: Model = section(Model, Kind.FIXED)
    optim: Optim = section(Optim)
    trainer: Trainer = section(Trainer)
    checkpoint: Checkpointing = section(Checkpointing)
    derive: Derive = section(Derive, Kind.FIXED)
    cache: Cache = section(Cache, Kind.PLACEMENT)
    ema: EMA = section(EMA)
    early_stopping: EarlyStopping = section(EarlyStopping)
    validation: Validation = section(Validation)
    logger: Config = key(LOGGERS, Kind.PLACEMENT)
    callbacks: Any = key(CODES | NULL, Kind.PLACEMENT, default=None)
    module: Config | None = key(CODE | NULL, default=None)

    # Not for the user to set: what a checkpoint notes about the command that started its run
    choices: Choices = section(Choices)
    chosen: list[str] = key(list_of(TEXT), Kind.COMMAND)  # the keys that were not left to a default or preset
    recipe: list[str] = key(list_of(TEXT), Kind.COMMAND)  # the keys that the GPU or the time budget chose
    started_in: str = key(TEXT, Kind.COMMAND)
    weights_alias: str = key(one_of("best", "last"), Kind.COMMAND)  # only there if `weights` was given as that


class LoadsModel(FindsRun, WritesOut):
    model: Detection = section(Detection)  # here null keeps the checkpoint's own
    backbone: Config | None = key(CODE | NULL, default=None)
    size: int | None = key(whole(32, 10_000) | NULL, default=None)
    proposals: int | None = key(COUNT | NULL, default=None)

    @property
    def model_changes(self) -> Config:
        return self.model.plain | {"size": self.size, "proposals": self.proposals}


class RunsModel(LoadsModel):
    trainer: Device = section(Device)
    tile: int | None = key(TILE)
    tile_overlap: float | None = key(TILE_OVERLAP)
    agnostic_nms: bool | None = key(FLAG | NULL, default=None)

    @property
    def uses_agnostic_nms(self) -> bool:
        return bool(self.agnostic_nms)


class ScoresSplit(RunsModel):
    data: Data = section(Data)
    detections: str | None = key(PATH | NULL)
    split: str = key(SPLIT)
    batch_size: int | None = key(COUNT | NULL, default=None)


class EvalSettings(ScoresSplit):
    threshold: Threshold = key(THRESHOLD | NULL)
    min_recall: float | None = key(FRACTION | NULL)
    min_precision: float | None = key(FRACTION | NULL)


class CompareSettings(ScoresSplit):
    ckpt_path: Paths = key(PATHS)  # type: ignore[assignment]
    detections: Paths = key(PATHS)  # type: ignore[assignment]


class ReviewSettings(TrainSettings, WritesOut):
    """Training's keys are for the models of `folds`."""

    detections: str | None = key(PATH | NULL)
    folds: int | None = key(whole(2) | NULL)
    split: str | None = key(SPLIT | NULL)
    labels: str | None = key(LABEL_FORMAT | NULL)
    top: int = key(whole(0))
    tile: int | None = key(TILE)
    tile_overlap: float | None = key(TILE_OVERLAP)
    backbone: Config | None = key(CODE | NULL, default=None)


class RunsSettings(WritesOut):
    runs_dir: str = key(PATH)


class PredictSettings(RunsModel):
    source: Paths = key(PATHS)
    threshold: Threshold = key(THRESHOLD | NULL)
    draw: bool = key(FLAG)
    labels: str | None = key(LABEL_FORMAT | NULL)
    every_n_frames: int = key(COUNT)
    classes: list[str | float] | str | None = key(list_of(TEXT | NUMBER) | TEXT | NUMBER | NULL)
    track: bool = key(FLAG)
    retries: int = key(whole(0))
    batch_size: int | None = key(COUNT | NULL)

    @property
    def uses_agnostic_nms(self) -> bool:
        """Labels to correct have one box an object."""
        return self.labels is not None if self.agnostic_nms is None else self.agnostic_nms


class ServeSettings(RunsModel):
    host: str = key(TEXT)
    port: int = key(whole(0, 65535))
    token: str | None = key(TEXT | NULL)
    label_studio_url: str | None = key(TEXT | NULL)
    threshold: Threshold = key(THRESHOLD | NULL)
    classes: list[str | float] | str | None = key(list_of(TEXT | NUMBER) | TEXT | NUMBER | NULL)
    batch_size: int | None = key(COUNT | NULL)


class DescribingViT(Section):
    name: str = key(TEXT)
    file: str | None = key(PATH | NULL)


class SelectModel(Detection):
    vit: DescribingViT = section(DescribingViT)


class SelectSettings(RunsModel):
    """The keys of a checkpoint's model are for the drafts, and `model.vit` is for choosing."""

    source: Paths = key(PATHS)
    count: int = key(COUNT)
    exclude: Paths = key(PATHS)
    labels: str | None = key(LABEL_FORMAT | NULL)
    threshold: Threshold = key(THRESHOLD | NULL)
    every_n_frames: int | None = key(COUNT | NULL)
    retries: int = key(whole(0))
    model: SelectModel = section(SelectModel)
    cache: Cache = section(Cache)

    @property
    def model_changes(self) -> Config:
        return {name: value for name, value in super().model_changes.items() if name != "vit"}


class ExportSettings(LoadsModel):
    format: str = key(one_of("onnx", "torchvision", "weights"))
    precision: str = key(one_of("fp32", "int8"))
    data: Data = section(Data)
    calibration_images: int = key(COUNT)
    val_images: int = key(COUNT)
    keep_float: list[str] = key(list_of(one_of("vit", "backbone", "rpn", "roi", "edges"), at_least=0))
    threshold: Threshold = key(THRESHOLD | NULL)


class CheckSettings(WritesOut):
    data: Data = section(Data)
    model: Model = section(Model)
    labels: str | None = key(LABEL_FORMAT | NULL)


class ImportedModel(Model):
    """There are no labels to derive these from."""

    frozen_stages: int = key(whole(0))
    min_size: int = key(whole(32))
    max_size: int = key(whole(32))
    anchor_ratios: list[float] = key(list_of(POSITIVE))


class ImportSettings(WritesOut):
    source: str | None = key(PATH | NULL)
    classes: list[str | float] | str | None = key(list_of(TEXT | NUMBER) | PATH | NULL)
    data: Data = section(Data)
    model: ImportedModel = section(ImportedModel)


SETTINGS: dict[str, type[Section]] = {
    "train": TrainSettings,
    "eval": EvalSettings,
    "runs": RunsSettings,
    "compare": CompareSettings,
    "review": ReviewSettings,
    "check": CheckSettings,
    "select": SelectSettings,
    "predict": PredictSettings,
    "serve": ServeSettings,
    "export": ExportSettings,
    "doctor": Section,
    "import": ImportSettings,
}
