"""The fluent face: each function and method checks its arguments and builds an op."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from plait.core import Op, Shuffling
from plait.core.iterate import read_dicts, read_whole, size_of
from plait.core.names import by_name
from plait.core.schedule import Schedule, scheduled_numbers
from plait.errors import ConfigError, column_names, flag, is_number, one_of, whole_number, wrong
from plait.media.crops import SCALE
from plait.ops.chat import ApplyChat
from plait.ops.decode import DecodeAudio, DecodeImages
from plait.ops.exclude import excluding
from plait.ops.filter import Filter
from plait.ops.from_iterable import FromIterable
from plait.ops.from_rows import op_over
from plait.ops.group_by_length import GroupByLength
from plait.ops.load_files import LoadFiles
from plait.ops.map import Map
from plait.ops.mix import Mix, Weighing
from plait.ops.mix.mixing import MixOptions
from plait.ops.mix.weights import phases_of, unit_of
from plait.ops.pack import Pack, mix_labels
from plait.ops.pack.defaults import Asked
from plait.ops.pack.packer import Packer
from plait.ops.read import DEFAULT_WINDOW, Read
from plait.ops.rename_columns import Rename
from plait.ops.repeat import Repeat
from plait.ops.select_columns import Select
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.ops.split import Part, Split, checked_fractions, count_of
from plait.ops.tokenize import Tokenize
from plait.plan.explain import explain
from plait.plan.plan import Plan, plan_of
from plait.rows import Rows
from plait.sources import listing

PathLike = str | os.PathLike[str]

_MOST_DEPTH = 250  # within Python's limit on nested calls
_SCHEMA_ROWS = 64  # run through users' functions to learn their types


class Dataset:
    """An immutable description of rows. Make one with `read`, `from_rows`, `from_iterable` or `mix`."""

    def __init__(self, op: Op, /) -> None:
        if not isinstance(op, Op):
            raise ConfigError("Make a Dataset with plait.read, from_rows, from_iterable or mix, and not directly.")
        if op.depth > _MOST_DEPTH:
            raise ConfigError(
                f"A pipeline can have {_MOST_DEPTH} operations in a row, where one that changes the rows' number or "
                "order counts as two. Join several functions into one map."
            )
        self._op, _ = op, op.traits  # worked out now, an op at a time

    @cached_property
    def _plan(self) -> Plan:
        """For reading without a loader, which measures nothing."""
        return plan_of(self._op)

    def shuffle(self, *, window: int | str | None = DEFAULT_WINDOW, unit: str = "block") -> Dataset:
        """Shuffles each source anew on every pass.

        It pools `window` at a time, over the whole job: a number of rows, a size such as "2GB", or None for all.
        `unit="file"` permutes whole files in place of blocks, so that compressed ones stream.
        """
        is_size = isinstance(window, str) and window.strip().lower().endswith("b")
        window = window if window is None or is_size else whole_number("window", window)
        return Dataset(self._op.shuffled(Shuffling(window, one_of("unit", unit, ("block", "file")) == "file")))

    def shuffle_buffer(self, size: int) -> Dataset:
        """Permutes `size` rows at a time, counted over all lanes. For packed rows and iterables."""
        return Dataset(BufferedShuffle(self._op, whole_number("size", size)))

    def repeat(self, times: int | None = None) -> Dataset:
        """Passes over the rows so many times, or forever. A weighted mix that is repeated forever keeps its shares."""
        if times is None:
            may_end = not all(chain[-1].traits.endless for _, chain in self._op.walk())  # or one of its sources may
            return Dataset(Repeat(self._op, None)) if may_end else self
        if self._op.traits.endless:
            raise ConfigError(f"These rows are endless already, so they cannot be repeated {times!r} times.")
        return Dataset(Repeat(self._op, whole_number("times", times)))

    def take(self, n: int) -> Dataset:
        """The source's first `n` rows in file order."""
        return Dataset(self._op.sliced(0, whole_number("n", n, 0)))

    def skip(self, n: int) -> Dataset:
        """All but the source's first `n` rows in file order."""
        return Dataset(self._op.sliced(whole_number("n", n, 0), None))

    def exclude(self, *, files: Iterable[PathLike] = (), rows: Mapping[str, Iterable[int]] | None = None) -> Dataset:
        """Leaves out whole `files`, and `rows` as `trace` names them: {file: [row, ...]}.

        It stands straight after the source, and may be added or grown when a run is resumed.
        """
        return Dataset(excluding(self._op, files, rows))

    def select_columns(self, names: str | Sequence[str]) -> Dataset:
        return Dataset(Select(self._op, column_names("names", names)))

    def rename_columns(self, old_to_new: Mapping[str, str]) -> Dataset:
        if not isinstance(old_to_new, Mapping) or not all(
            isinstance(name, str) for pair in old_to_new.items() for name in pair
        ):
            raise ConfigError(f"rename_columns takes a dict of old name: new name, not {old_to_new!r}.")
        return Dataset(Rename(self._op, dict(old_to_new)))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        with_rng: bool = False,
        processes: int = 0,
        threads: int = 0,
        on_error: str = "raise",
    ) -> Dataset:
        """Replaces each row with the dict `fn(row)`.

        `batched` calls `fn` with a dict of lists, of any length. `with_rng` adds a second argument: a NumPy
        generator keyed by seed, epoch and row, or a list of them if batched. `processes` runs `fn` in so
        many worker processes, and `threads` on so many threads. With `on_error="replace"`, another row of the same
        source takes the place of one for which `fn` raises.
        """
        if not callable(fn):
            raise ConfigError(f"map takes a function, not {fn!r}.")
        options = (flag("batched", batched), flag("with_rng", with_rng), whole_number("processes", processes, 0))
        count = whole_number("threads", threads, 0)
        return Dataset(Map(self._op, fn, *options, threads=count, replaces=_replaces(on_error)))

    def load_files(
        self,
        column: str,
        *,
        root: PathLike | Sequence[PathLike] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Turns the paths in `column`, or lists of them, into `{bytes, path}`. A rank reads those of its own rows.

        Relative paths start at `root`, by default the folder of the row's own file, and no path may lead out of it.
        With several roots, they start at the first.
        """
        roots = () if root is None else tuple(map(listing.absolute, listing.path_list("root", root)))
        options = None if storage_options is None else listing.checked_options(storage_options)
        return Dataset(LoadFiles(self._op, _one_column(column), roots, options).check_root())

    def decode_images(
        self,
        column: str | Sequence[str],
        *,
        size: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
        crop: str | None = "center",
        flip: bool = False,
        masks: str | Sequence[str] = (),
        scale: Sequence[float] = (0.08, 1.0),
        on_error: str = "raise",
        max_pixels: int = 8192 * 8192,
    ) -> Dataset:
        """Turns the bytes, `{bytes, path}` or lists of them in `column` into upright RGB arrays, [height, width, 3].

        With `size`, one number or (height, width), each picture is cropped ("center", "random" or None) and resized,
        and a batch is one array. With a list of such pairs, each picture gets the one nearest to its shape, and each
        global batch has pictures of one size. `flip` mirrors half of them. A picture over `max_pixels` is an error.

        Several columns, the pictures in one cell and the columns in `masks` share one crop and flip. Masks keep their
        values, as int64. `scale` is the least and the most of a picture's area that a random crop takes.
        """
        crop = None if crop is None else one_of("crop", crop, ("center", "random"))
        if size is None and crop == "random":
            raise wrong("crop", 'crop="random" needs a size to resize each crop to.')
        options = (_sizes(size), crop, flag("flip", flip), whole_number("max_pixels", max_pixels))
        names, masks = column_names("column", column), () if masks in ((), []) else column_names("masks", masks)
        shared = (_scale(scale, crop), names[1:], masks)
        return Dataset(DecodeImages(self._op, names[0], *options, *shared, replaces=_replaces(on_error)))

    def decode_audio(
        self,
        column: str,
        *,
        offset: str | None = None,
        duration: str | None = None,
        sample_rate: int | None = None,
        on_error: str = "raise",
        max_seconds: float = 600,
    ) -> Dataset:
        """Turns the bytes, `{bytes, path}` or lists of them in `column` into mono float32 samples.

        Without `sample_rate`, each keeps its own rate, which is added as `<column>_sample_rate`. A recording longer
        than `max_seconds` is an error. `offset` and `duration` name columns of seconds, and only that part is decoded.
        """
        rate = None if sample_rate is None else whole_number("sample_rate", sample_rate)
        if not is_number(max_seconds) or max_seconds <= 0:
            raise wrong("max_seconds", f"max_seconds must be a number above 0, not {max_seconds!r}.")
        name = _one_column(column)
        given = {"offset": offset, "duration": duration}
        times = (None if each is None else _one_column(each, argument) for argument, each in given.items())
        return Dataset(DecodeAudio(self._op, name, rate, float(max_seconds), *times, replaces=_replaces(on_error)))

    def filter(self, fn_or_arrow_expression: Any) -> Dataset:
        """Keeps the rows for which a function's result is truthy, or an Arrow expression is true."""
        return Dataset(Filter(self._op, fn_or_arrow_expression))

    def split(self, fractions: Mapping[str, float], *, key: str | None = None) -> dict[str, Dataset]:
        """Disjoint parts of about these sizes, by a hash of the column `key` or else of the row's number."""
        shares, column = checked_fractions(fractions), None if key is None else _one_column(key, "key")
        earlier = count_of(Split, self._op)
        return {name: Dataset(Split(self._op, Part(name, shares, column, earlier))) for name in fractions}

    def join(
        self,
        other: Dataset,
        *,
        on: str | Sequence[str] | None = None,
        prefix: str = "",
        missing: str = "raise",
        index: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Adds the columns of `other`, with `prefix` before their names. Those that both have must agree.

        Rows pair up as they are stored, or else by the unique key `on`: a name, or this side's and the other's. A list
        of keys gives lists, and with `missing="null"` a key that `other` lacks gives None. Its keys are indexed now,
        into the folder `index` or else the cache.
        """
        from plait.prepare.joining import joined

        if not isinstance(other, Dataset):
            raise wrong("other", f"join takes a Dataset, from plait.read or from_rows, not {type(other).__name__}.")
        return Dataset(joined(self._op, other._op, on, prefix, missing, index, storage_options))

    def partition(self, column: str) -> dict[Any, Dataset]:
        """An indexed dataset for each value of `column`, in the order of the values, ready for `mix`.

        It goes once over that column, now, and keeps its notes in the cache. A column of `key=value` folders needs no
        reading.
        """
        from plait.prepare.partition import partitioned

        return {value: Dataset(op) for value, op in partitioned(self._op, _one_column(column)).items()}

    def tokenize(
        self,
        tokenizer: Any,
        *,
        column: str = "text",
        eos: bool | int | str = True,
        engine: str | None = None,
        parse_special: bool = True,
    ) -> Dataset:
        """Adds `input_ids`. Takes "bytes", a Hugging Face name, a tokenizer.json or a tokenizer object."""
        from plait.tokenizers.tokenizer import load_tokenizer

        name = _one_column(column)
        loaded = load_tokenizer(tokenizer, eos=eos, engine=engine, parse_special=flag("parse_special", parse_special))
        return Dataset(Tokenize(self._op, loaded, name))

    def chat(
        self,
        tokenizer: Any,
        *,
        messages: str = "messages",
        prompt: str | None = None,
        response: str | None = None,
        max_length: int | None = None,
        truncate: str = "right",
        template: str | None = None,
        tools: str | None = "tools",
        variables: str | None = "chat_template_kwargs",
    ) -> Dataset:
        """Applies a chat template. Adds `input_ids`, and `labels` that are -100 outside the responses."""
        from plait.tokenizers.chat import Chat

        chat = Chat(
            tokenizer,
            messages=messages,
            prompt=prompt,
            response=response,
            max_length=max_length,
            truncate=truncate,
            template=template,
            tools=tools,
            variables=variables,
        )
        return Dataset(ApplyChat(self._op, chat))

    def pack(
        self,
        length: int | Schedule,
        *,
        method: str | None = None,
        columns: Sequence[str] | None = None,
        boundaries: bool | None = None,
        pad_id: int | None = None,
        overflow: str | None = None,
        labels: str | None = None,
        carry: Sequence[str] = (),
    ) -> Dataset:
        """Packs documents into rows of exactly `length` tokens.

        Args:
            method: "concat" joins documents and cuts rows; "best_fit" keeps them whole and pads, as it does for chats.
            columns: those to pack token by token: `input_ids`, with any `labels` and `loss_mask`. The others are left
                out. A mix's label among them gives each token the number of its source.
            boundaries: adds `position_ids` and `segment_ids`, which keep documents apart. Whole documents get them.
            pad_id: pads a row's tokens. With it, "concat" keeps the last row of finite data.
            overflow: a document that is longer than a row is "split", "truncate"d or "drop"ped, or can "raise" an
                error, as a chat does.
            labels: "next" shifts the labels, or else the tokens, so that each token's label is the one that follows.
            carry: with "best_fit", columns that give a row the joined lists of its documents, such as their pictures.
        """
        lengths = scheduled_numbers("length", length)
        asked = Asked(
            None if method is None else one_of("method", method, ("concat", "best_fit")),
            None if columns is None else column_names("columns", columns),
            None if boundaries is None else flag("boundaries", boundaries),
            None if overflow is None else one_of("overflow", overflow, ("split", "truncate", "drop", "raise")),
        )
        packer = Packer(
            lengths.values[0][1],
            asked.columns or (),
            pad_id=None if pad_id is None else whole_number("pad_id", pad_id, -(2**31)),
            labels=labels is not None and bool(one_of("labels", labels, ["next"])),
            mix_labels=mix_labels(self._op, asked.columns or ()),
            carry=() if isinstance(carry, list | tuple) and not carry else column_names("carry", carry),
        )
        return Dataset(Pack.of(self._op, asked, packer, lengths if len(lengths.values) > 1 else None))

    def group_by_length(self, *, column: str = "input_ids", batches: int = 128) -> Dataset:
        """Sorts so many batches' rows at a time into batches of similar length, and shuffles those."""
        return Dataset(GroupByLength(self._op, whole_number("batches", batches), _one_column(column)))

    def cache(
        self, folder: PathLike, *, version: Any = None, storage_options: Mapping[str, Any] | None = None
    ) -> Dataset:
        """Computes these finite rows once into `folder`, now, and reads them from there as an indexed source.

        A folder that is there already is checked by computing a sample again, unless a `version` vouches for it.
        """
        from plait.prepare.cache import cached

        return Dataset(cached(self._op, folder, version=version, storage_options=storage_options))

    def index(
        self, path: PathLike | None = None, *, version: Any = None, storage_options: Mapping[str, Any] | None = None
    ) -> Dataset:
        """Goes once over the rows, now, and notes which are kept and how many tokens each has.

        The pipeline is then indexed, filters and all, and stays so through `pack`. The notes go into the folder `path`,
        or else the cache. Stored ones are checked by computing a sample again, unless a `version` vouches for them.
        """
        from plait.prepare.index import indexed

        if (
            self._op.traits.indexed
            and self._op.traits.length_column
            and (path, version, storage_options) == (None,) * 3
        ):
            return self
        return Dataset(indexed(self._op, path, version=version, storage_options=storage_options))

    def head(self, n: int = 5) -> list[dict[str, Any]]:
        """The first rows, as dicts."""
        return list(read_dicts(self._plan.form.root, whole_number("n", n, 0)))

    @property
    def schema(self) -> pa.Schema:
        """The columns and their Arrow types. After a `map`, they are taken from the first rows."""
        if self._op.traits.typed:
            return pa.schema(self._op.traits.columns)
        return Rows.concat(list(read_whole(self._plan.form.root, _SCHEMA_ROWS))).arrow().schema

    def explain(self) -> str:
        """The pipeline, an operation a line, for people."""
        return explain(self._plan)

    def save_catalog(self, path: PathLike) -> None:
        """Saves what the scan of this source's files found, for `read(..., catalog=path)`."""
        source = getattr(self._op.chain()[0], "source", None)
        if source is None or not hasattr(source, "save_catalog"):
            raise ConfigError("Only a source made by `read` has a catalog. Save each source's before mixing.")
        source.save_catalog(path)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return read_dicts(self._plan.form.root)

    def __len__(self) -> int:
        size = size_of(self._plan.form.root)
        if size is None:
            why = "is endless" if self._op.traits.endless else "has no length until it is read; index() or cache() it"
            raise TypeError(f"This dataset {why}.")
        return size

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self.explain()


def read(
    paths: PathLike | Sequence[PathLike],
    *,
    columns: Sequence[str] | None = None,
    config: str | None = None,
    split: str | None = None,
    format: str | None = None,
    format_options: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    catalog: PathLike | None = None,
    max_line_bytes: int | None = None,
    max_depth: int | None = None,
) -> Dataset:
    """The rows of a file, folder, glob, URL, or a list of them. Scans the files now, or loads their catalog."""
    from plait.prepare.cache import read_cache
    from plait.prepare.plain_shards import read_whole
    from plait.sources.opening import open_files

    options = config, split, format, format_options, catalog, max_line_bytes, max_depth
    as_it_is = on_error == "raise" and all(each is None for each in options)
    if as_it_is and (stored := read_cache(paths, columns, storage_options)):
        return Dataset(stored)
    source = open_files(
        paths,
        columns=columns,
        config=config,
        split=split,
        format=format,
        format_options=format_options,
        on_error=on_error,
        storage_options=storage_options,
        catalog=catalog,
        max_line_bytes=max_line_bytes,
        max_depth=max_depth,
    )
    return Dataset(read_whole(source, storage_options))


def read_tokens(
    paths: PathLike | Sequence[PathLike],
    *,
    split: str | None = None,
    dtype: Any = None,
    eos: int | None = None,
    bos: int | None = None,
    length: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The documents of token files, or their runs of `length` tokens, in `input_ids`. No token is copied."""
    from plait.sources.tokens_opening import open_tokens

    source = open_tokens(
        paths, split=split, dtype=dtype, eos=eos, bos=bos, length=length, storage_options=storage_options
    )
    return Dataset(Read.whole(source))


def read_blt(
    chunks: PathLike | Sequence[PathLike],
    *,
    preprocess_dir: PathLike,
    entropy_model: str,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The preprocessed Arrow shards of chunks in the Byte Latent Transformer's layout."""
    from plait.sources.blt import open_blt

    source = open_blt(
        chunks, preprocess_dir=preprocess_dir, entropy_model=entropy_model, storage_options=storage_options
    )
    return Dataset(Read.whole(source))


def from_rows(rows: Any, *, threads: int = 0, processes: int = 0) -> Dataset:
    """Dicts, a dict of columns, an Arrow table, or a Hugging Face or map-style torch dataset.

    A map-style dataset's `__getitem__` runs on so many `threads`, or in so many worker `processes`.
    """
    return Dataset(op_over(rows, whole_number("threads", threads, 0), whole_number("processes", processes, 0)))


def from_iterable(factory: Callable[[], Iterable[Mapping[str, Any]]]) -> Dataset:
    """The dicts of `factory()`, which must give the same ones each time."""
    if not callable(factory):
        raise ConfigError(f"from_iterable takes a function that makes the iterable, not {factory!r:.80}.")
    return Dataset(FromIterable(factory))


def mix(
    sources: Mapping[Any, Dataset],
    weights: Mapping[Any, float] | Schedule | str | None = None,
    *,
    by: str = "rows",
    per: str = "row",
    method: str = "exact",
    until: str = "all",
    label: str | None = None,
    temperature: float | None = None,
    budget: float | None = None,
    max_passes: float | Mapping[Any, float] | None = None,
) -> Dataset:
    """Interleaves named datasets by weight.

    Without weights they go by rows, and with `weights="tokens"` by tokens, to the power of 1 / `temperature`. In a run
    of `budget` tokens, no source is gone over more than `max_passes` times.
    """
    if not isinstance(sources, Mapping) or not sources:
        given = "an empty one" if isinstance(sources, Mapping) else type(sources).__name__
        raise ConfigError(f'mix takes a dict of name: dataset, such as {{"web": web, "code": code}}, not {given}.')
    sources, max_passes = by_name(sources), by_name(max_passes) if isinstance(max_passes, Mapping) else max_passes
    for name, source in sources.items():
        if not isinstance(name, str) or not isinstance(source, Dataset):
            raise ConfigError(f"mix takes a dict of name: dataset, but got {name!r}: {type(source).__name__}.")
    rules = MixOptions(
        one_of("by", by, ("rows", "tokens")),
        one_of("per", per, ("row", "batch")),
        one_of("method", method, ("exact", "random")),
        one_of("until", until, ("all", "first")),
    )
    if by == "tokens" and weights is None:
        raise wrong("by", 'by="tokens" needs weights: how many tokens a source has is not known in advance.')
    ops = {name: sources[name]._op for name in sorted(sources)}
    name_column = None if label is None else _one_column(label, "label")
    phases = phases_of(weights, ops, by, temperature, budget, max_passes)
    weighing = Weighing("rows" if weights is None else weights if isinstance(weights, str) else None, temperature)
    return Dataset(Mix(ops, phases, rules, name_column, unit_of(weights), (budget, max_passes), weighing))


def _replaces(on_error: Any) -> bool:
    return one_of("on_error", on_error, ("raise", "replace")) == "replace"


def _sizes(size: Any) -> tuple[tuple[int, int], ...]:
    is_list = isinstance(size, list | tuple) and size and all(isinstance(each, list | tuple) for each in size)
    sizes = size if is_list else [] if size is None else [size]
    pairs = (each if isinstance(each, list | tuple) and len(each) == 2 else (each, each) for each in sizes)
    return tuple(dict.fromkeys((_side(height), _side(width)) for height, width in pairs))


def _scale(scale: Any, crop: str | None) -> tuple[float, float]:
    is_pair = isinstance(scale, list | tuple) and len(scale) == 2 and all(map(is_number, scale))
    if not (is_pair and 0 < scale[0] <= scale[1] <= 1):
        raise wrong("scale", f"scale must be (least, most) of the area, with 0 < least <= most <= 1, not {scale!r}.")
    if crop != "random" and tuple(scale) != SCALE:
        raise wrong("scale", 'scale is the area of a random crop, so it needs crop="random" and a size.')
    return float(scale[0]), float(scale[1])


def _side(pixels: Any) -> int:
    return whole_number("size", pixels, most=2**14)


def _one_column(name: Any, argument: str = "column") -> str:
    if not isinstance(name, str):
        raise wrong(argument, f"{argument} must be a column's name, not {name!r}.")
    return name
