import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, final, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self, Unpack

from monojog._attention import Options
from monojog._threads import Team

__version__: str

_Ids: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
_Messages: TypeAlias = Sequence[Mapping[str, str]]
_Prompt: TypeAlias = str | _Ids | _Messages

class _Options(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool

@final
class Reply:
    @property
    def text(self) -> str: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def finish_reason(self) -> Literal["stop", "length"]: ...

@final
class Stream:
    def __iter__(self) -> Self: ...
    def __next__(self) -> str: ...
    @property
    def reply(self) -> Reply: ...

@final
class Model:
    def __new__(
        cls,
        model: str | os.PathLike[str] = ...,
        *,
        dtype: Literal["auto", "f32", "bf16"] = "auto",
        threads: int | None = None,
        step_tokens: int | None = None,
        cache_memory: int | None = None,
    ) -> Self: ...
    @property
    def info(self) -> dict[str, Any]: ...
    def encode(self, text: str | _Messages) -> list[int]: ...
    def decode(self, ids: _Ids) -> str: ...
    def logits(self, ids: _Prompt, *, last: int | None = None) -> NDArray[np.float32]: ...
    @overload
    def generate(self, prompt: _Prompt, *, stream: Literal[False] = False, **options: Unpack[_Options]) -> Reply: ...
    @overload
    def generate(self, prompt: _Prompt, *, stream: Literal[True], **options: Unpack[_Options]) -> Stream: ...
    @overload
    def chat(self, messages: _Messages, *, stream: Literal[False] = False, **options: Unpack[_Options]) -> Reply: ...
    @overload
    def chat(self, messages: _Messages, *, stream: Literal[True], **options: Unpack[_Options]) -> Stream: ...
    def generate_batch(self, prompts: Sequence[_Prompt], **options: Unpack[_Options]) -> list[Reply]: ...

def main(arguments: Sequence[str]) -> int: ...

_Inputs: TypeAlias = tuple[Any, ...]
_Allocate: TypeAlias = Callable[[Any, tuple[int, ...], str | None], Any]

def forward(inputs: _Inputs, options: Options, keep_sums: bool, allocate: _Allocate, team: Team) -> tuple[Any, Any]: ...
def weights(inputs: _Inputs, options: Options, rows: Sequence[int], allocate: _Allocate, team: Team) -> Any: ...
def backward(
    inputs: _Inputs, options: Options, upstream: _Inputs, wanted: Sequence[bool], allocate: _Allocate, team: Team
) -> list[Any]: ...
