"""A loader's position is true whenever it is looked at, and wherever the loader is interrupted."""

import sys
import threading
from itertools import count, islice
from pathlib import Path

import pytest
from checker import documents, numbered

import plait

SOURCE = str(Path(plait.__file__).parent)


def packed():
    return documents([3, 9, 1, 20, 5, 7] * 50).shuffle().repeat().pack(8)


class AtEveryLine:
    """Calls a function before each line that plait runs on this thread."""

    def __init__(self, function):
        self._function = function

    def __enter__(self):
        self._before = sys.gettrace()
        sys.settrace(lambda frame, *_: self._line if frame.f_code.co_filename.startswith(SOURCE) else None)

    def __exit__(self, *_):
        sys.settrace(self._before)

    def _line(self, frame, event, _):
        if event == "line":
            self._function()
        return self._line


def true_states(dataset, steps):
    loader = plait.Loader(dataset, 4, lanes=2, steps=steps)
    return [loader.state_dict(), *(loader.state_dict() for _ in loader)]


def test_a_state_taken_at_any_line_of_next_is_true():
    expected, loader, seen = true_states(packed(), 40), plait.Loader(packed(), 4, lanes=2, steps=40), []
    with AtEveryLine(lambda: seen.append(loader.state_dict())):
        assert len(list(loader)) == 40
    assert {state["step"] for state in seen} == set(range(41))
    assert all(state == expected[state["step"]] for state in seen)


def test_a_state_is_true_though_batches_are_handed_over_while_it_is_made():
    loader, seen = plait.Loader(packed(), 4, lanes=2), []
    batches = iter(loader)
    with AtEveryLine(lambda: next(batches)):
        seen += [loader.state_dict() for _ in range(3)]
    expected = true_states(packed(), loader.step)
    assert loader.step > 10 and all(state == expected[state["step"]] for state in seen)


def test_states_from_a_checkpointing_thread_are_true():
    expected, loader, seen = true_states(packed(), 3000), plait.Loader(packed(), 4, lanes=2, steps=3000), []
    done, interval = threading.Event(), sys.getswitchinterval()

    def checkpoint():
        while not done.wait(1e-5):
            seen.append(loader.state_dict())

    thread = threading.Thread(target=checkpoint)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        list(loader)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert seen and all(state == expected[state["step"]] for state in seen)


@pytest.mark.parametrize(
    ("dataset", "prefetch", "stride"),
    [(numbered(12).shuffle(), 2, 1), (documents([3, 9, 1, 7]).shuffle().map(dict).pack(2), 0, 23)],
    ids=["prefetching", "on the caller's thread"],
)
@pytest.mark.slow
def test_ctrl_c_at_any_line_of_next_loses_no_batch(dataset, prefetch, stride):
    def epoch(interrupt_at):
        loader, lines, served = plait.Loader(dataset, 4, format="python", prefetch=prefetch), count(), []

        def interrupt():
            if next(lines) == interrupt_at:
                raise KeyboardInterrupt

        batches = iter(loader)
        while loader.epoch == 0:
            try:
                with AtEveryLine(interrupt):
                    batch = next(batches, None)
                served += [batch] * (batch is not None)
            except KeyboardInterrupt:
                pass
        stats = {**loader.stats(), "wait_seconds": None}
        return (served, list(islice(loader, 1)), stats), next(lines)

    expected, lines = epoch(None)
    assert len(expected[0]) == 3 and lines > 100
    for line in range(0, lines, stride):
        assert epoch(line)[0] == expected, f"interrupted at the {line}th line"
