"""The model card: a model's task, expected input and provenance. Field names are keys of card.json."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

FORMAT_VERSION = 1

SceneType = Literal["street", "airborne", "indoor", "object"]
Byte = Annotated[int, Field(ge=0, le=255)]
Length = Annotated[float, Field(gt=0, allow_inf_nan=False)]
UpEstimator = Literal["shared", "own"]


class Card(BaseModel):
    format: int = FORMAT_VERSION
    task: str
    architecture: str
    description: str = ""
    classes: list[str] = Field([], max_length=32_767)
    colours: list[tuple[Byte, Byte, Byte]] = []
    label_ids: list[int] | None = Field(None, description="Each class's id in the dataset's own label files.")
    asprs_codes: list[Byte] | None = Field(
        None, description="Each class's LAS classification code. If null, the codes follow from the class names."
    )
    object_sizes: dict[str, tuple[Length, Length]] = Field(
        {}, description="By class name, an object's typical length and width in metres."
    )
    scene_types: list[SceneType] = Field(
        [], description="What it was trained on. It gets other clouds only if it is named; if empty, it gets any."
    )
    units: Literal["m", "any"] = "m"
    up: Literal["y", "z"] = "z"
    up_estimator: UpEstimator = Field(
        "own", description="What finds an object's up axis: the shared, non-commercial network, or the model itself."
    )
    intensity_scale: float = Field(1.0, description="The brightest return, as the network expects it.")
    sensor_height: float | None = Field(None, description="Of the training rig over the ground, in metres.")
    spacing: float | None = Field(None, gt=0, description="Metres between nearest points in the training scans.")
    batch: int = Field(1, ge=1, le=256, description="How many waiting requests may share a network call.")
    base: str | None = Field(None, description="The model whose network it runs, if it has none of its own.")
    caches: bool = Field(False, description="It keeps work on recent clouds, so each should return to one process.")
    training_data: str
    training_splits: dict[str, list[str]] = Field(
        {}, description="By dataset name, the splits that it was trained on and has no sample digests of."
    )
    command: str | None = None
    licence: str
    commercial_use: bool = Field(False, description="Whether the terms of its weights allow commercial use.")
    accuracy: dict[str, Any] | None = Field(None, description="Measured on data that training and tuning never saw.")
    network: dict[str, Any] = Field({}, description="The architecture's own settings.")
    weights_sha256: str = ""

    def is_prefix_of(self, classes: list[str]) -> bool:
        """Whether a result's `classes` are this card's, with or without appended ones such as `ceiling`."""
        return bool(self.classes) and classes[: len(self.classes)] == self.classes

    @model_validator(mode="after")
    def _check_class_list_lengths(self) -> "Card":
        if not len(self.classes) == len(self.colours) == len(self.label_ids or self.classes):
            raise ValueError("classes, colours and label_ids must have the same length")
        if self.asprs_codes is not None and len(self.asprs_codes) != len(self.classes):
            raise ValueError("classes and asprs_codes must have the same length")
        return self

    @model_validator(mode="after")
    def _inherit_up_estimator_terms(self) -> "Card":
        self.commercial_use &= self.up_estimator != "shared"
        return self
