"""The option and response schemas of /v1/classify and /v1/parts."""

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from pointserve.schemas import Confidence, Instance, Options, ResponseBase, Units, UpAxis
from pointserve_partseg.partslip.prompt import MAX_NAME_COUNT, MAX_NAME_LENGTH, split_prompt


class ObjectOptions(Options):
    up: UpAxis = None
    units: Units = Field(None, description="Only `degrees` has an effect, since the object's scale is normalized.")


class ClassifyOptions(ObjectOptions):
    top: int = Field(5, ge=1, le=32_767, description="How many classes to return.")


class Guess(BaseModel):
    name: str = Field(alias="class")
    score: float


class ClassifyAnswer(ResponseBase):
    top: list[Guess] = Field(description="The most likely classes, by descending score.")
    up: str = Field(description="The up axis that was used.")
    batch: int = Field(description="How many requests shared the network call.")


class PartsOptions(ObjectOptions):
    category: str | None = Field(
        None, max_length=256, description="One of the model's categories. Inferred if omitted."
    )
    prompt: str | None = Field(
        None,
        description=f"Up to {MAX_NAME_COUNT} part names of up to {MAX_NAME_LENGTH} characters, comma-separated.",
    )
    confidence: Confidence = False
    views: bool = Field(False, description="With a prompt, also return the rendered views and their boxes.")
    aggregate: bool = Field(False, description="With a prompt, average the detector's features across views.")

    @field_validator("prompt")
    @classmethod
    def _validate_prompt(cls, prompt: str | None, info: ValidationInfo) -> str | None:
        if prompt is not None:
            split_prompt(prompt)
            if info.data.get("category") is not None:
                raise ValueError("`prompt` and `category` are mutually exclusive; send one or the other")
        return prompt


class Part(BaseModel):
    name: str = Field(alias="class")
    found: bool = Field(description="Whether any point has its label.")
    score: float = Field(description="The confidence that the object has this part. Below 0.5, it is not found.")
    points: int


class Detection(BaseModel):
    name: str = Field(alias="class")
    score: float = Field(description="The box's vote weight, relative to that name's highest in any view.")
    box: list[int] = Field(description="Left, top, right and bottom, in pixels.")


class View(BaseModel):
    elevation: int
    azimuth: int
    image: str = Field(description="A JPEG in base64, with the boxes drawn.")
    boxes: list[Detection]


class PartsAnswer(ResponseBase):
    classes: list[str]
    labels: list[int] = Field(description="For every input point, in order, an index into `classes` or -1.")
    confidence: list[float] | None = None
    category: str | None = Field(None, description="Without a prompt: the explicit or inferred category.")
    up: str | None = Field(None, description="Without a prompt: the up axis that was used.")
    batch: int | None = Field(None, description="Without a prompt: how many requests shared the network call.")
    instance_ids: list[int] | None = Field(None, description="With a prompt: an index into `instances`, or -1.")
    instances: list[Instance] | None = None
    parts: list[Part] | None = Field(None, description="With a prompt: one for each of `classes`.")
    cached: bool | None = Field(None, description="With a prompt: whether the cloud's features were cached.")
    views: list[View] | None = None
