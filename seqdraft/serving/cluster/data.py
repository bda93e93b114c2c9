"""A corpus over many workers, on Ray Data."""

import logging
import os
import warnings
from typing import Any

from seqdraft.errors import InputError, Option, OptionError, SeqdraftError
from seqdraft.runtime.request.notices import lost_text
from seqdraft.runtime.settings.options import whole_number
from seqdraft.serving.cluster.instance import is_private, require_ray
from seqdraft.serving.cluster.workers import place
from seqdraft.serving.config import ModelToOpen

log = logging.getLogger("seqdraft")

LOADING = ("device", "precision", "threads", "revision", "max_cache_bytes")


def generate_dataset(
    dataset: Any,
    model: str | os.PathLike[str],
    *,
    column: str = "text",
    output_column: str = "output",
    workers: int = 1,
    gpus_per_worker: float | None = None,
    rows_per_task: int = 256,
    retries: int = 3,
    **options: Any,
) -> Any:
    """A `ray.data.Dataset` with each row's generated text added, and all its other columns kept.

    Each worker opens the model once. `options` are the arguments of `Generator` and of its `generate`.
    A task whose worker dies is run again up to `retries` times.
    """
    require_ray()
    import ray.data

    if not isinstance(dataset, ray.data.Dataset):
        raise OptionError(Option("dataset"), f" must be a ray.data.Dataset, not {type(dataset).__name__}.")
    whole_number("workers", workers)
    whole_number("rows_per_task", rows_per_task)
    whole_number("retries", retries, 0)
    for name, idle in (("num_return_sequences", 1), ("logprobs", False), ("trace", False)):
        if options.get(name) not in (None, idle):
            raise OptionError("generate_dataset keeps one text a row. Leave out ", Option(name), ".")
    if not isinstance(model, str | os.PathLike):
        raise OptionError("Workers open the model themselves, so give a path or a Hub id. Export it first.")
    if any(name.startswith("accept_") for name in options):
        log.warning("Relaxed acceptance is lossy: outputs may differ from the model's own.")
    source = ModelToOpen(os.fspath(model), **{name: options.pop(name) for name in LOADING if name in options})
    (placed,), resources = place([source.exported() if is_private() else source], workers, gpus_per_worker)
    if workers > 1:  # a block goes to one worker, however large it is
        dataset = dataset.repartition(target_num_rows_per_block=rows_per_task)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of retries, with no successor yet
        return dataset.map_batches(
            Generate,
            fn_constructor_args=(placed, column, output_column, options),
            compute=ray.data.ActorPoolStrategy(size=workers),
            batch_size=rows_per_task,
            batch_format="pyarrow",
            udf_modifying_row_count=False,
            max_task_retries=retries,  # by default Ray would try for ever a batch that kills its worker
            **resources,
        )


class Generate:
    """One worker. Ray Data restarts it if it dies, and runs its unfinished tasks again."""

    def __init__(self, model: ModelToOpen, column: str, output_column: str, options: dict[str, Any]) -> None:
        self._generator = model.open()
        self._column, self._output_column, self._options = column, output_column, options

    def __call__(self, rows: Any) -> Any:
        """pyarrow.Table -> the same table with one more column"""
        import pyarrow

        names = rows.column_names
        if self._column not in names:
            raise OptionError(
                f"The dataset has no column {self._column!r}. Set ",
                Option("column"),
                f" to one of: {', '.join(names)}.",
            )
        if self._output_column in names:
            raise OptionError(
                f"The dataset already has a column {self._output_column!r}. Set another ", Option("output_column"), "."
            )
        texts = rows[self._column].to_pylist()
        key = "id" if "id" in names else self._column  # an index within a task would mean nothing to the caller
        try:
            for index, text in enumerate(texts):
                if not isinstance(text, str | list):  # a column of numbers would pass for one source's token ids
                    raise InputError(f"its {self._column} is {text!r}. Give a string or a list of token ids.", index)
            results = self._generator.generate(texts, **self._options | {"warn_unknown": False})
        except InputError as error:
            raise SeqdraftError(f"The row with {key} {rows[key][error.index].as_py()!r:.80}: {error.reason}") from None
        for message in lost_text(results, "row", lambda index: f"{rows[key][index].as_py()!r:.80}"):
            log.warning(message)
        outputs = pyarrow.array([result.text for result in results], pyarrow.string())
        return rows.append_column(self._output_column, outputs)
