"""`monojog.train`, and the link between the processes that `torchrun` starts."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from monojog import _native

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Path: TypeAlias = str | os.PathLike[str]
Group: TypeAlias = tuple[int, int, Callable[["NDArray[np.float32]"], object]]


@contextmanager
def process_group() -> Iterator[Group | None]:
    """This process's rank, how many there are, and their sum; or None if it is alone."""
    loaded = sys.modules.get("torch.distributed")
    is_joined = loaded is not None and loaded.is_available() and loaded.is_initialized()
    if not is_joined and os.environ.get("WORLD_SIZE", "1") == "1":
        yield None
        return
    import torch
    from torch import distributed

    if not is_joined:
        distributed.init_process_group("gloo")
    try:
        yield (
            distributed.get_rank(),
            distributed.get_world_size(),
            lambda numbers: distributed.all_reduce(torch.from_numpy(numbers)),
        )
    finally:
        if not is_joined:
            distributed.destroy_process_group()


def train(
    data: Path | Iterable[Path] | Iterable[Mapping[str, Any]],
    out: Path,
    model: Path | None = None,
    *,
    lora: bool = False,
    rank: int | None = None,
    alpha: float | None = None,
    quant: Literal["int8", "int4"] | None = None,
    adapter: Path | None = None,
    arch: Literal["gpt2", "llama"] | None = None,
    position: Literal["learned", "sinusoidal", "rope"] | None = None,
    layers: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    width: int | None = None,
    tokenizer: Literal["bytes", "bpe"] | None = None,
    vocabulary: int | None = None,
    context: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    dropout: float | None = None,
    val_fraction: float | None = None,
    seed: int = 0,
    in_order: bool = False,
    device: str = "cpu",
    dtype: Literal["auto", "f32", "bf16"] = "auto",
    threads: int | None = None,
    eval_every: int | None = None,
    save_every: int | None = None,
    recompute: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Trains a new model, or `model`, and saves the result in the new folder `out`.

    `data` is a file or a folder, several of them, or the rows that a JSON Lines file would hold. The keywords are the
    flags of `monojog train`, and the result is what its `--json` prints. Ctrl-C saves a checkpoint before it raises.
    """
    options = {name: value for name, value in locals().items() if name not in ("data", "out")}
    flags = [f"--output={os.fspath(out)}"]
    for name, value in options.items():
        if value is not None and value is not False:
            flag = "--" + name.replace("_", "-")
            flags.append(flag if value is True else f"{flag}={value}")
    if isinstance(data, Mapping):
        raise TypeError('data cannot be one dict; give a list of rows, such as [{"text": "..."}]')
    with ExitStack() as stack:
        paths, rows = [], None
        for item in [data] if isinstance(data, str | os.PathLike) else data:
            if not isinstance(item, Mapping):
                if not os.path.exists(item):
                    raise FileNotFoundError(
                        f'there is no file {item!s:.200}; to train on a text itself, give {{"text": ...}}'
                    )
                paths.append(os.fspath(item))
                continue
            if rows is None:
                paths.append(os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "rows.jsonl"))
                rows = stack.enter_context(open(paths[-1], "w", encoding="utf-8"))
            print(json.dumps(dict(item)), file=rows)
        if rows is not None:
            rows.flush()
        try:
            return _native.train([*flags, "--", *paths], stack.enter_context(process_group()))
        except ValueError as error:
            raise ValueError(str(error).replace(f"{rows.name}, line", "row") if rows else str(error)) from None
