from quantserve_proto import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RelayRequest(_message.Message):
    __slots__ = ("request", "resume_state", "progress", "cache_salt", "key_priority", "allow_other_weights")
    class ProgressEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Progress
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    RESUME_STATE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    KEY_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ALLOW_OTHER_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    request: _inference_pb2.GenerateRequest
    resume_state: bytes
    progress: _containers.MessageMap[int, Progress]
    cache_salt: bytes
    key_priority: int
    allow_other_weights: bool
    def __init__(self, request: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., resume_state: _Optional[bytes] = ..., progress: _Optional[_Mapping[int, Progress]] = ..., cache_salt: _Optional[bytes] = ..., key_priority: _Optional[int] = ..., allow_other_weights: _Optional[bool] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("token_ids", "finished")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finished: bool
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., finished: _Optional[bool] = ...) -> None: ...

class ResumeState(_message.Message):
    __slots__ = ("fingerprint", "id", "prompt_ids", "defaults", "vocabulary")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    id: str
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    defaults: _inference_pb2.GenerateRequest
    vocabulary: str
    def __init__(self, fingerprint: _Optional[str] = ..., id: _Optional[str] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., defaults: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., vocabulary: _Optional[str] = ...) -> None: ...
