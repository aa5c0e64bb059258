from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("cloud", "filename", "options", "images")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CLOUD_FIELD_NUMBER: _ClassVar[int]
    FILENAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    cloud: bytes
    filename: str
    options: _containers.ScalarMap[str, str]
    images: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, cloud: _Optional[bytes] = ..., filename: _Optional[str] = ..., options: _Optional[_Mapping[str, str]] = ..., images: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class Vector3(_message.Message):
    __slots__ = ("x", "y", "z")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    Z_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    z: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ..., z: _Optional[float] = ...) -> None: ...

class Pose(_message.Message):
    __slots__ = ("matrix",)
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    matrix: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, matrix: _Optional[_Iterable[float]] = ...) -> None: ...

class Match(_message.Message):
    __slots__ = ("submap", "score", "pose", "covariance")
    SUBMAP_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    POSE_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_FIELD_NUMBER: _ClassVar[int]
    submap: str
    score: float
    pose: Pose
    covariance: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, submap: _Optional[str] = ..., score: _Optional[float] = ..., pose: _Optional[_Union[Pose, _Mapping]] = ..., covariance: _Optional[_Iterable[float]] = ...) -> None: ...

class Box(_message.Message):
    __slots__ = ("centre", "size", "axes")
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    centre: Vector3
    size: Vector3
    axes: _containers.RepeatedCompositeFieldContainer[Vector3]
    def __init__(self, centre: _Optional[_Union[Vector3, _Mapping]] = ..., size: _Optional[_Union[Vector3, _Mapping]] = ..., axes: _Optional[_Iterable[_Union[Vector3, _Mapping]]] = ...) -> None: ...

class Instance(_message.Message):
    __slots__ = ("id", "class_name", "score", "points", "box", "velocity", "moving")
    ID_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAME_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    VELOCITY_FIELD_NUMBER: _ClassVar[int]
    MOVING_FIELD_NUMBER: _ClassVar[int]
    id: int
    class_name: str
    score: float
    points: int
    box: Box
    velocity: Vector3
    moving: bool
    def __init__(self, id: _Optional[int] = ..., class_name: _Optional[str] = ..., score: _Optional[float] = ..., points: _Optional[int] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., velocity: _Optional[_Union[Vector3, _Mapping]] = ..., moving: _Optional[bool] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("model", "arrays", "classes", "details_json", "warnings", "timings_ms", "instances", "pose", "located", "matches", "tracking_state", "restarted")
    class ArraysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    class TimingsMsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    DETAILS_JSON_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_MS_FIELD_NUMBER: _ClassVar[int]
    INSTANCES_FIELD_NUMBER: _ClassVar[int]
    POSE_FIELD_NUMBER: _ClassVar[int]
    LOCATED_FIELD_NUMBER: _ClassVar[int]
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    TRACKING_STATE_FIELD_NUMBER: _ClassVar[int]
    RESTARTED_FIELD_NUMBER: _ClassVar[int]
    model: str
    arrays: _containers.MessageMap[str, Array]
    classes: _containers.RepeatedScalarFieldContainer[str]
    details_json: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    timings_ms: _containers.ScalarMap[str, float]
    instances: _containers.RepeatedCompositeFieldContainer[Instance]
    pose: Pose
    located: bool
    matches: _containers.RepeatedCompositeFieldContainer[Match]
    tracking_state: str
    restarted: bool
    def __init__(self, model: _Optional[str] = ..., arrays: _Optional[_Mapping[str, Array]] = ..., classes: _Optional[_Iterable[str]] = ..., details_json: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ..., timings_ms: _Optional[_Mapping[str, float]] = ..., instances: _Optional[_Iterable[_Union[Instance, _Mapping]]] = ..., pose: _Optional[_Union[Pose, _Mapping]] = ..., located: _Optional[bool] = ..., matches: _Optional[_Iterable[_Union[Match, _Mapping]]] = ..., tracking_state: _Optional[str] = ..., restarted: _Optional[bool] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("id", "request", "task", "latest_only", "timeout_ms", "timestamp", "pose")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    LATEST_ONLY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    POSE_FIELD_NUMBER: _ClassVar[int]
    id: str
    request: Request
    task: str
    latest_only: bool
    timeout_ms: int
    timestamp: float
    pose: Pose
    def __init__(self, id: _Optional[str] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., task: _Optional[str] = ..., latest_only: _Optional[bool] = ..., timeout_ms: _Optional[int] = ..., timestamp: _Optional[float] = ..., pose: _Optional[_Union[Pose, _Mapping]] = ...) -> None: ...

class FrameAnswer(_message.Message):
    __slots__ = ("id", "answer", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    answer: Answer
    error: Error
    def __init__(self, id: _Optional[str] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Analysis(_message.Message):
    __slots__ = ("answers", "errors")
    class AnswersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Answer
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Answer, _Mapping]] = ...) -> None: ...
    class ErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Error
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.MessageMap[str, Answer]
    errors: _containers.MessageMap[str, Error]
    def __init__(self, answers: _Optional[_Mapping[str, Answer]] = ..., errors: _Optional[_Mapping[str, Error]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "detail")
    CODE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    code: str
    detail: str
    def __init__(self, code: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models_json",)
    MODELS_JSON_FIELD_NUMBER: _ClassVar[int]
    models_json: str
    def __init__(self, models_json: _Optional[str] = ...) -> None: ...

class MapRequest(_message.Message):
    __slots__ = ("map", "submap", "options", "file", "filename")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MAP_FIELD_NUMBER: _ClassVar[int]
    SUBMAP_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    FILENAME_FIELD_NUMBER: _ClassVar[int]
    map: str
    submap: str
    options: _containers.ScalarMap[str, str]
    file: bytes
    filename: str
    def __init__(self, map: _Optional[str] = ..., submap: _Optional[str] = ..., options: _Optional[_Mapping[str, str]] = ..., file: _Optional[bytes] = ..., filename: _Optional[str] = ...) -> None: ...

class MapReply(_message.Message):
    __slots__ = ("json", "file")
    JSON_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    json: str
    file: bytes
    def __init__(self, json: _Optional[str] = ..., file: _Optional[bytes] = ...) -> None: ...
