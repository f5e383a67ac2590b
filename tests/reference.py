"""The order, stated slowly and plainly: one row at a time, in Python integers, with nothing from plait.

A pipeline is a tuple: ("source", blocks, window), ("repeat", inner, times), ("filter", inner, test),
("pack", inner, length), ("indexed_pack", inner, length) or ("mix", {name: inner}, {name: weight}). A row is a list of
tokens. The input of an indexed pack is a source, perhaps repeated.
"""

from fractions import Fraction
from itertools import count, islice

import xxhash

ONE = 2**64
GOLDEN = 0x9E3779B97F4A7C15


def key_of(*parts):
    text = "".join(f"{len(part)}:{part}" if isinstance(part, str) else f"{part};" for part in parts)
    return xxhash.xxh3_64_intdigest(text.encode())


def splitmix(key, counter):
    x = (key + (counter + 1) * GOLDEN) % ONE
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % ONE
    x = (x ^ x >> 27) * 0x94D049BB133111EB % ONE
    return x ^ x >> 31


def shuffled(items, key):
    bits = (len(items) - 1).bit_length()
    return [items[index] for index in sorted(range(len(items)), key=lambda index: splitmix(key, index) >> bits)]


def cut(items, parts):
    size, odd = divmod(len(items), parts)
    rest = iter(items)
    return [list(islice(rest, size + (part < odd))) for part in range(parts)]


def stride(lanes):
    def roughness(value):
        total, a, b = 0, ONE, value
        while b > 2**40:
            total, a, b = total + a // b, b, a % b
        return total

    return min(((GOLDEN + turn * ONE) // lanes for turn in range(lanes)), key=roughness)


def size_of(pipeline):
    """The rows of a finite indexed pipeline; None for any other."""
    kind, inner, option = pipeline
    if kind == "source":
        return sum(map(len, inner))
    if kind == "indexed_pack":
        (_, blocks, _), times = passes_of(inner)
        return times and times * sum(len(row) for block in blocks for row in block) // option
    if kind == "repeat":
        return option and size_of(inner) and option * size_of(inner)
    sizes = [size_of(each) for each in inner.values()] if kind == "mix" else [None]
    return None if None in sizes else sum(sizes)


def passes_of(pipeline):
    """The source under some repeats, and how many times it is gone over; None if for ever."""
    kind, inner, option = pipeline
    if kind == "source":
        return pipeline, 1
    source, times = passes_of(inner)
    return source, times and option and times * option


class Reference:
    def __init__(self, seed, lanes, epoch=0):
        self.seed, self.lanes, self.epoch = seed, lanes, epoch

    def batches(self, pipeline, batch_size):
        lanes = [self.lane(pipeline, lane, 0, ()) for lane in range(self.lanes)]
        while batch := [row for lane in lanes for row in islice(lane, batch_size // self.lanes)]:
            yield batch

    def lane(self, pipeline, lane, pass_, path):
        kind, inner, option = pipeline
        return iter(getattr(self, kind)(inner, option, lane, pass_, path))

    def source(self, blocks, window, lane, pass_, path):
        rows = [row for block in blocks for row in block]
        key = key_of(self.seed, self.epoch, key_of(*path), "shuffle")
        if window is None:
            return cut(rows, self.lanes)[lane]
        if len(rows) <= window:
            return shuffled(rows, splitmix(key, pass_))[lane :: self.lanes]
        blocks = [block for block in blocks if block]
        own = cut([row for block in shuffled(blocks, key_of(key, "blocks", pass_)) for row in block], self.lanes)[lane]
        width = max(1, window // self.lanes, len(rows) // len(blocks))
        windows = cut(own, max(1, -(-(len(rows) // self.lanes) // width)))
        return [
            row for at, each in enumerate(windows) for row in shuffled(each, key_of(key, "window", pass_, lane, at))
        ]

    def repeat(self, inner, times, lane, pass_, path):
        size = size_of(inner)
        for number in count() if times is None else range(times):
            turned = lane + number if size is None else lane - number * size
            yield from self.lane(inner, turned % self.lanes, pass_ * (times or 0) + number, path)

    def filter(self, inner, test, *where):
        return filter(test, self.lane(inner, *where))

    def pack(self, inner, length, *where):
        tokens = (token for row in self.lane(inner, *where) for token in row)
        while len(row := list(islice(tokens, length))) == length:
            yield row

    def indexed_pack(self, inner, length, lane, pass_, path):
        tokens = self.lane_tokens(inner, length, lane, pass_, path)
        while row := list(islice(tokens, length)):
            yield row

    def lane_tokens(self, inner, length, lane, pass_, path):
        """The passes lie end to end. Each round of them is cut into one range for each lane."""
        ((_, blocks, window), times), lanes = passes_of(inner), self.lanes
        numbers = count(pass_) if times is None else range(pass_ * times, (pass_ + 1) * times)
        stream = (token for number in numbers for row in self.documents(blocks, window, number, path) for token in row)
        tokens = sum(len(row) for block in blocks for row in block)
        size, served = max(tokens, lanes * length), [0] * lanes
        for number in count() if times is None else range(tokens * times // size - 1):
            for turn, part in enumerate(cut(list(islice(stream, size)), lanes)):
                owner = (number * size + turn) % lanes
                served[owner] += len(part)
                yield from part * (owner == lane)
        # What is left of finite data brings each lane to a whole number of rows.
        for owner, rows in enumerate(cut(range(tokens * times // length), lanes)):
            yield from list(islice(stream, len(rows) * length - served[owner])) * (owner == lane)

    def documents(self, blocks, window, pass_, path):
        """A pass: the blocks are shuffled, and then the documents within each window of whole blocks."""
        blocks, rows = [block for block in blocks if block], sum(map(len, blocks))
        if window is None:
            return [row for block in blocks for row in block]
        key = key_of(self.seed, self.epoch, key_of(*path), "tokens")
        blocks = [block for block in shuffled(blocks, key_of(key, "blocks", pass_)) if any(block)]
        width = max(1, len(blocks) if rows <= window else -(-window * len(blocks) // (self.lanes * rows)))
        windows = [[row for block in blocks[at : at + width] for row in block] for at in range(0, len(blocks), width)]
        return [row for at, each in enumerate(windows) for row in shuffled(each, key_of(key, "documents", pass_, at))]

    def mix(self, sources, weights, lane, pass_, path):
        live, before = {}, 0
        finite = size_of(("mix", sources, weights)) is not None
        for name in sorted(sources):
            live[name] = self.lane(sources[name], (lane - before) % self.lanes, pass_, (*path, name))
            before += size_of(sources[name]) if finite else 0
        step = stride(self.lanes)
        for offset in count():
            point = (lane * ONE // self.lanes + offset * step) % ONE
            while True:
                if not live:
                    return
                total, reached = sum(Fraction(weights[name]) for name in live), 0
                for name in live:
                    reached += Fraction(weights[name])
                    if point < reached * ONE // total:
                        break
                row = next(live[name], None)
                if row is not None:
                    break
                del live[name]
            yield row
