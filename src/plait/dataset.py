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
    """An immutable description of rows. Make one with `read`, `read_tokens`, `from_rows`, `from_iterable` or `mix`.

    Methods give new datasets, and one dataset can serve many loaders. Iterating gives the rows as `head` does. `len` is
    their exact number, or a TypeError where that is not known.

    Example:
        >>> data = plait.from_rows({"n": [1, 2]})
        >>> len(data), list(data)
        (2, [{'n': 1}, {'n': 2}])
    """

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
        """The rows in a new order on every pass, which follows from the loader's seed.

        It reaches through `map`, `filter`, `tokenize`, `mix` and `repeat` to the sources, so it may stand before or
        after them. After `pack` and on iterables, use `shuffle_buffer`.

        Args:
            window: How much of each source the whole job pools at a time: a number of rows, a size such as "2GB", or
                None for all. A source that fits is shuffled uniformly. A size goes by the average row in the files,
                unpacked and with all columns. Parquet stores a repeated value once, so such rows take more memory.
            unit: "block" draws on blocks from all over a source. "file" permutes whole files, which mixes less, but
                lets compressed shards stream.

        Example:
            >>> [row["n"] for row in plait.from_rows({"n": range(5)}).shuffle()]
            [1, 2, 4, 3, 0]
        """
        is_size = isinstance(window, str) and window.strip().lower().endswith("b")
        window = window if window is None or is_size else whole_number("window", window)
        return Dataset(self._op.shuffled(Shuffling(window, one_of("unit", unit, ("block", "file")) == "file")))

    def shuffle_buffer(self, size: int) -> Dataset:
        """The rows, permuted a run at a time. It is for packed rows and iterables.

        Args:
            size: The rows in a run, counted over all lanes; at most 2**27. A resume reads the current run again.

        Example:
            >>> [row["n"] for row in plait.from_rows({"n": range(6)}).shuffle_buffer(3)]
            [2, 1, 0, 4, 3, 5]
        """
        return Dataset(BufferedShuffle(self._op, whole_number("size", size)))

    def repeat(self, times: int | None = None) -> Dataset:
        """The rows, pass after pass. A weighted mix that is repeated forever keeps its shares.

        Args:
            times: The number of passes. None is endless.

        Example:
            >>> [row["n"] for row in plait.from_rows({"n": [1, 2]}).repeat(2)]
            [1, 2, 1, 2]
        """
        if times is None:
            may_end = not all(chain[-1].traits.endless for _, chain in self._op.walk())  # or one of its sources may
            return Dataset(Repeat(self._op, None)) if may_end else self
        if self._op.traits.endless:
            raise ConfigError(f"These rows are endless already, so they cannot be repeated {times!r} times.")
        return Dataset(Repeat(self._op, whole_number("times", times)))

    def take(self, n: int) -> Dataset:
        """The source's first rows, in file order.

        It is refused after `shuffle`, `repeat`, `pack`, `mix`, or a `filter` without an `index`.

        Args:
            n: How many rows to keep. After `index`, only those that the filters keep are counted.

        Example:
            >>> list(plait.from_rows({"n": range(5)}).take(2))
            [{'n': 0}, {'n': 1}]
        """
        return Dataset(self._op.sliced(0, whole_number("n", n, 0)))

    def skip(self, n: int) -> Dataset:
        """All but the source's first rows, in file order. It may stand wherever `take` may.

        Args:
            n: How many rows to leave out.

        Example:
            >>> list(plait.from_rows({"n": range(5)}).skip(3))
            [{'n': 3}, {'n': 4}]
        """
        return Dataset(self._op.sliced(whole_number("n", n, 0), None))

    def exclude(self, *, files: Iterable[PathLike] = (), rows: Mapping[str, Iterable[int]] | None = None) -> Dataset:
        r"""The source without some files or rows, named as `Loader.trace` names them.

        It stands straight after the source. A resumed run may exclude more, never less. Leave the files in place, since
        they still count in the order. A mix's `max_passes` counts only the other rows. So do the default weights of
        measured sources, for the rows that are excluded when the run begins.

        Args:
            files: Whole files. The end of a path is enough, if only one file has it.
            rows: `{file: [row, ...]}`, where each file's rows count from 0.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("a.txt").write_text("good\nbad\n")
            >>> list(plait.read("a.txt").exclude(rows={"a.txt": [1]}))
            [{'text': 'good'}]
        """
        return Dataset(excluding(self._op, files, rows))

    def select_columns(self, names: str | Sequence[str]) -> Dataset:
        """The rows with only some of their columns.

        Args:
            names: A column's name, or a list of them in the order wanted.

        Example:
            >>> plait.from_rows([{"a": 1, "b": 2}]).select_columns("b").head()
            [{'b': 2}]
        """
        return Dataset(Select(self._op, column_names("names", names)))

    def rename_columns(self, old_to_new: Mapping[str, str]) -> Dataset:
        """The rows with other names for some columns.

        Args:
            old_to_new: `{old name: new name}`.

        Example:
            >>> plait.from_rows([{"content": "Hi"}]).rename_columns({"content": "text"}).head()
            [{'text': 'Hi'}]
        """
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
        """The rows that a function makes of these, one for one.

        The function runs ahead of the training loop, and may see a row again after a resume or an error. Without
        `threads` or `processes` it gets one call at a time, but not always from the same thread, which matters to a
        `sqlite3` connection. A loader's operations and sources share their workers.

        Args:
            fn: Takes a row as a dict and returns the new row, with the same keys every time. Values may be anything,
                but get their types from each rank's part of each batch, so give a column values of one kind. Numbers,
                text and dates keep their former type where that changes no value. Values are not copied: do not reuse
                an array or list.
            batched: Passes and takes a dict of lists, of up to 1,024 rows. How rows are grouped varies, so a row's
                result must not depend on the others.
            with_rng: Passes a second argument: a NumPy generator keyed by seed, epoch, pass and row, or a list of them
                if batched.
            processes: Runs `fn` in so many worker processes (POSIX only; at most 1,024), with the same batches for any
                number. Lambdas and closures work, and a killed worker's work is redone. Workers get `fn` afresh at each
                epoch, seek and load. Only in them are the global generators of `random`, NumPy and torch seeded for
                each row; a batched function that draws from one gets a row at a time. Elsewhere, such draws give a
                warning.
            threads: Runs a thread-safe `fn` on so many threads (at most 4,096), in place of `processes`. That is
                usually faster for work that releases the GIL, as Pillow, NumPy and torch do.
            on_error: "raise", or "replace" to serve another row of the source in place of one for which `fn` raises.

        Example:
            >>> plait.from_rows({"n": [2]}).map(lambda row: {**row, "square": row["n"] ** 2}).head()
            [{'n': 2, 'square': 4}]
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
        """The rows with `{"bytes": ..., "path": ...}` in place of paths. A rank reads only its own rows' files.

        A file that is missing, or whose path leads out of the root, is a DataError.

        Args:
            column: Holds paths or lists of them. None stays None.
            root: Where relative paths start; by default the folder of the row's own file. With a list they start at the
                first, and may lie in any. Rows from memory need it, and so do caches, unless they and their sources are
                local.
            storage_options: For a remote root. By default they are the source's, on its own server.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("a.wav").write_bytes(b"RIFF")
            >>> plait.from_rows({"audio": ["a.wav"]}).load_files("audio", root=".").head()
            [{'audio': {'bytes': b'RIFF', 'path': 'a.wav'}}]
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
        """The rows with upright RGB `uint8` arrays, [height, width, 3], in place of picture files.

        It needs the `images` extra. The columns of one call, their masks and the pictures in one cell share one crop
        and flip, which are keyed by seed, epoch, pass and row.

        Args:
            column: One or several columns of bytes, `{bytes, path}` or lists of them. "jpg;png" means the first of
                these that a row has, and the array gets the first name.
            size: One number or (height, width), at most 16,384. Pictures are resized bilinearly, and a batch is one
                array. Without it they keep their sizes, and a batch is a list. With a list of pairs, a row gets the one
                nearest to its first picture's shape, and each global batch has one size.
            crop: What is resized. "center" is the largest middle part of `size`'s shape. "random" is a part in a shape
                from 3:4 to 4:3, as in torchvision's RandomResizedCrop. None stretches the whole picture.
            flip: Mirrors half of the rows, left to right.
            masks: Columns of masks, which are resized by nearest neighbour and keep their values, as int64.
            scale: The least and the most of a picture's area that a random crop takes.
            on_error: "raise", or "replace" to serve another row of the source in place of one that cannot be decoded.
            max_pixels: A larger picture is refused from its header, and so is one too long and thin to resize in that
                room. Pillow's own limit holds as well.

        Example:
            >>> black = b"P6 4 3 255 " + bytes(36)  # a PPM file
            >>> [batch] = plait.Loader(plait.from_rows({"image": [black]}).decode_images("image", size=2), 1)
            >>> batch["image"].shape
            (1, 2, 2, 3)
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
        """The rows with mono `float32` samples in place of sound files. It needs the `audio` extra.

        Args:
            column: Holds bytes, `{bytes, path}` or lists of them.
            offset: A column of the seconds at which to begin. None, here or in a row, means the start.
            duration: A column of the seconds to decode. None means up to the end. A segment may pass the end by 0.1
                seconds, and then stops there.
            sample_rate: The rate to resample to, at most 2**20. Without it each recording keeps its own, which is added
                as `<column>_sample_rate`; two rates are then refused by `Pad`, or if that column is left out.
            on_error: "raise", or "replace" to serve another row of the source in place of one that cannot be decoded.
            max_seconds: A longer recording or segment is refused, and so is one with more samples than 8 channels at 96
                kHz have in that time.

        Example:
            >>> import soundfile
            >>> soundfile.write("second.wav", [0.0] * 8000, 8000)
            >>> clips = plait.from_rows({"audio": ["second.wav"]}).load_files("audio", root=".")
            >>> len(clips.decode_audio("audio", sample_rate=16_000).head()[0]["audio"])
            16000
        """
        rate = None if sample_rate is None else whole_number("sample_rate", sample_rate)
        if not is_number(max_seconds) or max_seconds <= 0:
            raise wrong("max_seconds", f"max_seconds must be a number above 0, not {max_seconds!r}.")
        name = _one_column(column)
        given = {"offset": offset, "duration": duration}
        times = (None if each is None else _one_column(each, argument) for argument, each in given.items())
        return Dataset(DecodeAudio(self._op, name, rate, float(max_seconds), *times, replaces=_replaces(on_error)))

    def filter(self, fn_or_arrow_expression: Any) -> Dataset:
        """The rows that pass a test.

        Args:
            fn_or_arrow_expression: A function of a row, whose result is truthy to keep it; or an expression that gives
                its columns by name, such as `pyarrow.compute.field("score") > 0.5`.

        Example:
            >>> plait.from_rows({"n": [1, 2, 3]}).filter(lambda row: row["n"] % 2).head()
            [{'n': 1}, {'n': 3}]
        """
        return Dataset(Filter(self._op, fn_or_arrow_expression))

    def split(self, fractions: Mapping[str, float], *, key: str | None = None) -> dict[str, Dataset]:
        """A dict of disjoint parts that together have every row. No seed changes them. Split before `pack`.

        Args:
            fractions: `{name: share}`. The shares add up to 1, and a part has about its share of the rows.
            key: The column whose hash chooses a row's part, so that equal keys stay together: text, bytes, numbers,
                dates or lists of them. 1 and 1.0 are equal. By default it is the row's number, which changes if files
                are added.

        Example:
            >>> parts = plait.from_rows({"n": range(100)}).split({"train": 0.9, "val": 0.1})
            >>> {name: len(list(part)) for name, part in parts.items()}
            {'train': 89, 'val': 11}
        """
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
        """The rows with another dataset's columns added. Columns that both have must agree.

        Args:
            other: One source, with any row-wise operations that draw no random numbers. `cache` a mix or an iterable
                first.
            on: The key's name, or this side's and the other's. A key is text or a whole number, and unique in `other`,
                whose keys are indexed now. A list of keys gives lists. By default rows pair up as stored.
            prefix: Goes before the names of `other`'s columns.
            missing: "raise", or "null" to give None for a key that is unknown or None.
            index: A folder or URL for the index of the keys. By default it goes into the machine's cache.
            storage_options: For a remote `index`, as in `read`.

        Example:
            >>> texts = plait.from_rows({"id": [1, 2], "text": ["Dogs bark.", "Cats purr."]})
            >>> plait.from_rows({"id": [2]}).join(texts, on="id").head()
            [{'id': 2, 'text': 'Cats purr.'}]
        """
        from plait.prepare.joining import joined

        if not isinstance(other, Dataset):
            raise wrong("other", f"join takes a Dataset, from plait.read or from_rows, not {type(other).__name__}.")
        return Dataset(joined(self._op, other._op, on, prefix, missing, index, storage_options))

    def partition(self, column: str) -> dict[Any, Dataset]:
        """A dict of an indexed dataset for each value of a column, ready for `mix`. It is sorted, with None last.

        It reads that column once, now, unless the column comes from `key=value` folders.

        Args:
            column: Holds up to 4,096 different values: text, whole numbers, booleans, dates or None.

        Example:
            >>> parts = plait.from_rows({"lang": ["en", "de", "en"]}).partition("lang")
            >>> {lang: len(part) for lang, part in parts.items()}
            {'de': 1, 'en': 2}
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
        """The rows with their text's tokens added, as `input_ids`.

        It works on a copy of the tokenizer, whose own padding and truncation are switched off. BPE dropout is refused.
        The settings beside a tokenizer.json count as they do in transformers 5, such as the tokens that only they
        declare, and `split_special_tokens`. One that contradicts the file is a ConfigError.

        Args:
            tokenizer: A Hugging Face name, a tokenizer.json or its folder, or an object of tokenizers or transformers,
                which all need the `tokenizers` extra; a tiktoken encoding; or "bytes", which gives BOS 1, each UTF-8
                byte + 4 and EOS 2, and leaves 0 for padding.
            column: Holds the text.
            eos: True ends each document with one end token: the one that the tokenizer adds itself, or else its EOS. A
                token or an id is added unless the tokenizer has just added the same. False adds nothing.
            engine: "fastokens" uses that extra, for byte-level BPE only. By default it is the tokenizer's own library.
            parse_special: Whether text such as "<|endoftext|>" in a document becomes that special token. For tiktoken
                and "bytes" it never does.

        Example:
            >>> plait.from_rows({"text": ["Hi"]}).tokenize("bytes").head()
            [{'text': 'Hi', 'input_ids': [1, 76, 109, 2]}]
        """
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
        """The rows with their chats' `input_ids` added, and unshifted `labels` that are -100 outside the responses.

        The other columns stay. A chat that is malformed, has nothing to train on, or would lose text in the template is
        a DataError.

        Args:
            tokenizer: As for `tokenize`.
            messages: A column of lists of `{"role", "content"}`, or of ShareGPT's `{"from", "value"}`. Other keys, such
                as `tool_calls`, reach the template unless they are null.
            prompt: With `response`, a column in place of `messages`. It holds text or lists of messages.
            response: The column that answers `prompt`, in either form. Only it gets labels.
            max_length: Cuts longer chats. `Loader.stats` counts the tokens cut, and the chats left with no label.
            truncate: The side to cut. "left" keeps the last response, which "right" can remove whole.
            template: Jinja text to use in place of the tokenizer's chat template.
            tools: A column of each row's tools, as a list of JSON schemas or its JSON text. None reads none. The
                default column may be absent, but one that you name must exist.
            variables: Likewise, a column of each row's dict of other variables for the template.

        Example:
            >>> template = "{{ messages[0].content }}{% generation %}{{ messages[1].content }}{% endgeneration %}"
            >>> pairs = plait.from_rows([{"q": "2+2=", "a": "4"}])
            >>> pairs.chat("bytes", prompt="q", response="a", template=template).head()[0]["labels"]
            [-100, -100, -100, -100, 56]
        """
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
        """Rows of exactly `length` tokens, made of these documents. Repeat before it, and mix after it.

        Args:
            length: The tokens in a row, at most 2**26, or a Schedule of them.
            method: "concat" joins documents and cuts rows. "best_fit" keeps documents whole and pads, fitting about 96
                rows' worth at a time. The default is "best_fit" after `chat`, and otherwise "concat".
            columns: Those to pack token by token; by default `input_ids`, with any `labels` and `loss_mask`. The others
                are left out. A mix's label among them gives each token the number of its source, by sorted name,
                and padding 0.
            boundaries: Keeps documents apart. It adds `position_ids`, which restart with each piece of a document, and
                `segment_ids`, which count from 1 and are 0 on padding. It is the default for "best_fit".
            pad_id: Pads `input_ids`, or else the first column; `labels` get -100 and all else 0. Without it, "best_fit"
                pads with 0, and "concat" drops the last partial row of finite data.
            overflow: What becomes of a document longer than a row: "split", "truncate", "drop", or "raise" for a
                DataError. The default is "raise" for chats in "best_fit", and otherwise "split".
            labels: "next" shifts the labels, or else the tokens, so that each token's label is the one that follows.
            carry: Columns that go with whole documents, such as their pictures: a row gets its documents' lists,
                joined. It needs "best_fit" and an `overflow` other than "split".

        Example:
            >>> plait.from_rows({"input_ids": [[1, 2, 3], [4, 5]]}).pack(4, pad_id=0).head()
            [{'input_ids': [1, 2, 3, 4]}, {'input_ids': [5, 0, 0, 0]}]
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
        """The rows in shuffled batches of similar length. Only row-wise operations, such as `map`, may follow.

        Args:
            column: Holds lists, whose lengths count, or numbers such as durations.
            batches: How many batches' rows are sorted at a time; at most 2**27 rows in all.

        Example:
            >>> data = plait.from_rows({"seconds": [1, 9, 2, 8]}).group_by_length(column="seconds")
            >>> sorted(sorted(batch["seconds"].tolist()) for batch in plait.Loader(data, 2))
            [[1, 2], [8, 9]]
        """
        return Dataset(GroupByLength(self._op, whole_number("batches", batches), _one_column(column)))

    def cache(
        self, folder: PathLike, *, version: Any = None, storage_options: Mapping[str, Any] | None = None
    ) -> Dataset:
        """These finite rows, computed once, now, and read from a folder as an indexed source.

        Put `shuffle` and `repeat` after it. A killed call goes on where it stopped, and of several ranks one writes
        while the others wait. A folder that was made from other data or operations is refused, never overwritten.
        Dictionary and view types are stored as plain ones. The counts of what was filtered, dropped or padded stay with
        the cache, for `explain` and `Loader.stats`.

        Args:
            folder: A path or URL of its own, which `read` opens too.
            version: Vouches for your functions: change it when their results would change. By default a stored cache is
                checked by computing a sample again.
            storage_options: For a remote folder, as in `read`.

        Example:
            >>> stored = plait.from_rows({"text": ["Hi"]}).tokenize("bytes").cache("tokens")
            >>> list(stored) == list(plait.read("tokens"))
            True
        """
        from plait.prepare.cache import cached

        return Dataset(cached(self._op, folder, version=version, storage_options=storage_options))

    def index(
        self, path: PathLike | None = None, *, version: Any = None, storage_options: Mapping[str, Any] | None = None
    ) -> Dataset:
        """The same rows, measured now: plait notes which are kept and how many tokens each has.

        The pipeline then has an exact length and seeks without reading, filters and all. It takes one source, after the
        last `filter`, `split`, `map` and `tokenize`, and before any `repeat`, `pack` or `mix`. A `map` with `with_rng`
        may come before it if that never changes a row's length, and no filter follows it. Ranks that reach one folder
        share the work, and a killed call goes on where it stopped. At a URL, one rank builds it while the others wait.

        Args:
            path: A folder or URL of its own, for a job on several machines. A stale index there is refused. By default
                the index goes into the machine's cache, where a stale one is built anew. A map-style dataset without a
                path or a version is indexed anew each time.
            version: Vouches for your functions: change it when their results would change. By default a stored index is
                checked by computing a sample again.
            storage_options: For a remote path, as in `read`.

        Example:
            >>> len(plait.from_rows({"n": range(10)}).filter(lambda row: row["n"] > 6).index())
            3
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
        """The first rows, as dicts with lists for arrays, in the order of one lane with seed 0.

        Args:
            n: The most rows to give.

        Example:
            >>> plait.from_rows({"n": range(100)}).head(2)
            [{'n': 0}, {'n': 1}]
        """
        return list(read_dicts(self._plan.form.root, whole_number("n", n, 0)))

    @property
    def schema(self) -> pa.Schema:
        """The columns and their Arrow types. After a `map`, they are taken from the first rows.

        Example:
            >>> plait.from_rows({"n": [1]}).schema
            n: int64
        """
        if self._op.traits.typed:
            return pa.schema(self._op.traits.columns)
        return Rows.concat(list(read_whole(self._plan.form.root, _SCHEMA_ROWS))).arrow().schema

    def explain(self) -> str:
        """The pipeline as text for people, an operation a line. The last says whether it is indexed or streaming.

        Example:
            >>> print(plait.from_rows({"n": range(9)}).take(3).explain())
            read(from_rows: 0 to 3 of 9 rows)
            indexed, 3 rows; columns: n
        """
        return explain(self._plan)

    def save_catalog(self, path: PathLike) -> None:
        """Saves what the scan of this source's files found, so that `read(..., catalog=path)` need not scan them.

        Args:
            path: A path or URL outside the data's folder, or with a name that starts with `_`. It may replace an older
                catalog, but no other file.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("a.txt").write_text("Hi")
            >>> plait.read("a.txt").save_catalog("a.catalog")
            >>> len(plait.read("a.txt", catalog="a.catalog"))
            1
        """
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
    """A dataset of the rows in files, which are scanned now. Nothing is converted or written beside them.

    Args:
        paths: A file, folder, glob, braces such as "s-{000..099}.tar", URL, or a list of them. Folders and globs are
            read in natural order, and a list as given.
        columns: Those to read; by default all.
        config: One of the configs in the folder's dataset card; by default the card's default.
        split: The split to read, such as "train", or "all". Files of several splits are refused without it.
        format: "jsonl", "json", "parquet", "arrow", "csv", "tsv", "text", "tar", "mds", "images", "audio", or a
            registered Format's name. By default the content decides, and then the suffix.
        format_options: What the files cannot say for themselves, such as `{"encoding": "cp1252"}`. The manual's page on
            formats lists each format's options.
        on_error: "raise", or "skip" to leave bad records out, with a warning. A cut or damaged file is never skipped.
        storage_options: Goes to a URL's fsspec filesystem, as in `{"profile": "training"}`.
        catalog: What `Dataset.save_catalog` saved for these files, in place of a scan.
        max_line_bytes: A larger record is a DataError. It is 256 MiB by default, and must be under 2 GiB.
        max_depth: JSON that is nested more deeply is a bad record. It is 128 by default, and at most 256.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("a.jsonl").write_text('{"text": "Hi", "score": 1}')
        >>> plait.read("*.jsonl", columns=["text"]).head()
        [{'text': 'Hi'}]
    """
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
    """A dataset of the documents in token files, as `input_ids`. No token is copied, and no row spans two files.

    It reads what Megatron, OLMo, datatrove, llm.c, nanoGPT and NumPy write. Where files have no index of their
    documents, pass one of `eos`, `bos` and `length`, or one token as both `eos` and `bos` if it begins and ends each.

    Args:
        paths: As for `read`, or a Megatron prefix or `.idx`.
        split: The split to read, or "all". `train.bin` beside `val.bin` is refused without it.
        dtype: A NumPy integer type. It is never guessed, and must agree with the one that the files state, if any.
        eos: Documents end after this token, and keep it. What follows the last one is a document too.
        bos: Documents begin at this token. What precedes the first one is a document too.
        length: Rows are runs of so many tokens, whatever the documents. Each file's remainder is dropped.
        storage_options: As for `read`.

    Example:
        >>> import numpy as np
        >>> np.array([5, 6, 0, 7, 0], np.uint16).tofile("train.bin")
        >>> plait.read_tokens("train.bin", dtype="uint16", eos=0).head()
        [{'input_ids': [5, 6, 0]}, {'input_ids': [7, 0]}]
    """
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
    """A dataset of the Byte Latent Transformer's preprocessed Arrow shards.

    A gap in a chunk's shard numbers, or a shard without its `.complete` marker, is a DataError.

    Args:
        chunks: The folder of the files `<name>.chunk.<NN>.jsonl`, a glob, or one chunk.
        preprocess_dir: Holds the shards, under `<name>/<entropy_model>/`.
        entropy_model: The name of the model that gave the entropies.
        storage_options: As for `read`.

    Example:
        >>> data = plait.read_blt("dclm", preprocess_dir="pre", entropy_model="transformer_100m")  # doctest: +SKIP
        >>> rows = data.tokenize("bytes").pack(8192, columns=["input_ids", "entropies"])  # doctest: +SKIP
    """
    from plait.sources.blt import open_blt

    source = open_blt(
        chunks, preprocess_dir=preprocess_dir, entropy_model=entropy_model, storage_options=storage_options
    )
    return Dataset(Read.whole(source))


def from_rows(rows: Any, *, threads: int = 0, processes: int = 0) -> Dataset:
    """A dataset of rows that the program holds.

    Args:
        rows: Dicts, a dict of columns, an Arrow table, a Hugging Face dataset, or a map-style dataset of dicts. Each
            rank asks a map-style dataset only for the rows that it needs.
        threads: Runs a map-style dataset's `__getitem__` on so many threads, as in `Dataset.map`.
        processes: Runs it in so many worker processes instead.

    Example:
        >>> plait.from_rows({"text": ["a", "b"]}).head()
        [{'text': 'a'}, {'text': 'b'}]
    """
    return Dataset(op_over(rows, whole_number("threads", threads, 0), whole_number("processes", processes, 0)))


def from_iterable(factory: Callable[[], Iterable[Mapping[str, Any]]]) -> Dataset:
    """A dataset of the dicts in a generator, database cursor or stream. Every rank goes through all of it.

    A resume replays it from the start, unless it has `state_dict` and `load_state_dict`. Then plait saves that state,
    which must be JSON, every 256 items.

    Args:
        factory: A function that makes the iterable, with the same items each time. Leave a Hugging Face stream
            unshuffled, since its state omits its buffer.

    Example:
        >>> plait.from_iterable(lambda: ({"n": n} for n in range(2))).head()
        [{'n': 0}, {'n': 1}]
    """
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
    """A dataset that interleaves named datasets by weight. It has every source's columns, with None for missing values.

    Args:
        sources: `{name: dataset}`. A source of a mix within the mix is known as "outer/inner".
        weights: `{name: weight}` for every source, where 0 pauses one, or a Schedule of such dicts. "tokens" weighs
            each by its tokens, and None by its rows in one pass. Unless a source is measured, None counts the rows
            before a `filter`, and is refused after a `pack`.
        by: What the weights are shares of: "rows", or "tokens" for the length of `input_ids`, which needs weights.
        per: "row", or "batch" to fill each global batch from one source.
        method: "exact" keeps each source within 8 rows of its share over the first million rows, and gives every rank
            each source in proportion. "random" draws independently, and still resumes exactly.
        until: With "all", finite sources drop out as they end, so each row comes once. With "first", the mix ends when
            a source that has no rows left is next due.
        label: The name of a column to add, with each row's source.
        temperature: Where `weights` is "tokens" or None, sizes count to the power 1 / temperature: higher is flatter.
        budget: The tokens of the whole run, given with `max_passes`. It only sets weights, so end the run with the
            Loader's `steps`. It does not go with a Schedule.
        max_passes: How often a source may be gone over within `budget`: a number, or a dict with one for each. A source
            that would pass it gets a lower weight, and the others share the excess in proportion.

    Example:
        >>> web, code = plait.from_rows({"text": ["page"]}).repeat(), plait.from_rows({"text": ["file"]}).repeat()
        >>> data = plait.mix({"web": web, "code": code}, {"web": 3, "code": 1}, label="source")
        >>> round(next(iter(plait.Loader(data, 1000)))["source"].count("web"), -1)
        750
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
