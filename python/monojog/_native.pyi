import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, final, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self, Unpack

from monojog._attention import Options
from monojog._threads import Team
from monojog._train import Group

__version__: str

_Ids: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
_Messages: TypeAlias = Sequence[Mapping[str, Any]]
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
    no_speculation: bool
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    schema: Mapping[str, Any] | type | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    single_call: bool
    logprobs: int | None
    prompt_logprobs: bool
    num_beams: int | None
    thinking: bool | None
    truncate: bool

@final
class Reply:
    @property
    def text(self) -> str: ...
    @property
    def reasoning(self) -> str: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]: ...
    @property
    def tool_calls(self) -> list[dict[str, Any]]: ...
    @property
    def logprobs(self) -> list[dict[str, Any]]: ...
    @property
    def prompt_logprobs(self) -> list[dict[str, Any]]: ...

@final
class Stream:
    def __iter__(self) -> Self: ...
    def __next__(self) -> str: ...
    @property
    def reply(self) -> Reply: ...

_By: TypeAlias = Literal["token", "grapheme", "word"]
_Part: TypeAlias = Literal["encoder", "decoder", "cross"]
_Path: TypeAlias = str | os.PathLike[str]

@final
class Inspection:
    @property
    def attention(self) -> NDArray[np.float32] | Any: ...
    @property
    def hidden_states(self) -> NDArray[np.float32] | Any: ...
    @property
    def top_keys(self) -> NDArray[np.int32]: ...
    @property
    def top_weights(self) -> NDArray[np.float32]: ...
    @property
    def entropy(self) -> NDArray[np.float32]: ...
    @property
    def text(self) -> str: ...
    @property
    def tokens(self) -> list[str]: ...
    @property
    def ids(self) -> list[int]: ...
    @property
    def part(self) -> _Part: ...
    @property
    def layers(self) -> list[int]: ...
    @property
    def heads(self) -> list[int]: ...
    @property
    def rows(self) -> list[int]: ...
    def labels(self, by: _By = "word") -> list[str]: ...
    def grouped(self, by: _By = "word", *, skip_first: bool = False) -> NDArray[np.float32]: ...
    def totals(self, by: _By = "word", *, spans: Sequence[tuple[int, int]] | None = None) -> NDArray[np.float32]: ...
    @overload
    def html(self, path: None = None, *, by: _By | None = None, skip_first: bool = False) -> str: ...
    @overload
    def html(self, path: _Path, *, by: _By | None = None, skip_first: bool = False) -> None: ...
    @overload
    def svg(self, path: None = None, *, by: _By | None = None, skip_first: bool = False) -> str: ...
    @overload
    def svg(self, path: _Path, *, by: _By | None = None, skip_first: bool = False) -> None: ...
    def save(self, path: _Path) -> None: ...
    def _repr_html_(self) -> str: ...

@final
class Model:
    def __new__(
        cls,
        model: _Path = ...,
        *,
        adapter: _Path | None = None,
        device: str = "cpu",
        dtype: Literal["auto", "f32", "bf16"] = "auto",
        quant: Literal["int8", "int4"] | None = None,
        kv_cache: Literal["auto", "int8"] | None = None,
        threads: int | None = None,
        step_tokens: int | None = None,
        cache_memory: int | None = None,
        cache_dir: _Path | None = None,
        cache_dir_size: int | None = None,
        start_early: bool = False,
    ) -> Self: ...
    @property
    def info(self) -> dict[str, Any]: ...
    def encode(self, text: str | _Messages, **options: Unpack[_Options]) -> list[int]: ...
    def decode(self, ids: _Ids) -> str: ...
    def logits(
        self, ids: _Prompt, *, reply: Reply | _Ids | None = None, last: int | None = None
    ) -> NDArray[np.float32]: ...
    @overload
    def generate(self, prompt: _Prompt, *, stream: Literal[False] = False, **options: Unpack[_Options]) -> Reply: ...
    @overload
    def generate(self, prompt: _Prompt, *, stream: Literal[True], **options: Unpack[_Options]) -> Stream: ...
    @overload
    def chat(self, messages: _Messages, *, stream: Literal[False] = False, **options: Unpack[_Options]) -> Reply: ...
    @overload
    def chat(self, messages: _Messages, *, stream: Literal[True], **options: Unpack[_Options]) -> Stream: ...
    def inspect(
        self,
        prompt: _Prompt,
        layers: _Ids | None = None,
        heads: _Ids | None = None,
        *,
        part: _Part | None = None,
        rows: _Ids | None = None,
        reply: Reply | _Ids | None = None,
        attention: bool = True,
        hidden_states: bool = False,
        top_k: int | None = None,
    ) -> Inspection: ...
    def generate_batch(self, prompts: Sequence[_Prompt], **options: Unpack[_Options]) -> list[Reply]: ...
    def embed(
        self,
        texts: str | Iterable[str | _Ids],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
        normalize: bool = False,
    ) -> NDArray[np.float32]: ...
    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> NDArray[np.float32]: ...
    def fill(self, text: str, *, top_k: int = 5) -> dict[str, Any]: ...
    def batch(
        self, file: _Path, out: _Path, *, raw: bool = False, system: str | None = None, **options: Unpack[_Options]
    ) -> dict[str, int]: ...
    def eval(self, text: str, *, against: Model | None = None, context: int | None = None) -> dict[str, Any]: ...

def convert(
    model: _Path,
    out: _Path,
    *,
    adapter: _Path | None = None,
    dtype: Literal["auto", "f32", "bf16"] = "auto",
    quant: Literal["int8", "int4"] | None = None,
    threads: int | None = None,
) -> None: ...
def main(arguments: Sequence[str], group: Group | None) -> int: ...
def train(flags: Sequence[str], group: Group | None) -> dict[str, Any]: ...

_Inputs: TypeAlias = tuple[Any, ...]
_Allocate: TypeAlias = Callable[[Any, tuple[int, ...], str | None], Any]

def forward(inputs: _Inputs, options: Options, keep_sums: bool, allocate: _Allocate, team: Team) -> tuple[Any, Any]: ...
def weights(inputs: _Inputs, options: Options, rows: Sequence[int], allocate: _Allocate, team: Team) -> Any: ...
def backward(
    inputs: _Inputs, options: Options, upstream: _Inputs, wanted: Sequence[bool], allocate: _Allocate, team: Team
) -> list[Any]: ...
