"""`decode_audio(offset=, duration=)`."""

import io
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
from support.files import write
from support.media import as_ffmpeg_reads, by_ffmpeg, recorded, tone

import plait

RATE = 16_000
TIMES = {"offset": "offset", "duration": "duration"}


def speech(seconds, rate=RATE):
    """No two stretches of it are alike. Its length is no multiple of any codec's frames."""
    times = np.arange(int(seconds * rate) + 77) / rate
    noise = np.random.default_rng(0).standard_normal(len(times))
    return (0.3 * np.sin(2 * np.pi * (200 + 9 * times) * times) + 0.1 * noise).astype(np.float32)


FILES = {
    "wav": lambda: recorded(np.c_[speech(4, 44_100), speech(4, 44_100)[::-1]], 44_100),
    "flac": lambda: recorded(speech(8), RATE, "FLAC"),
    "ogg": lambda: recorded(speech(8), RATE, "OGG"),
    "quiet.ogg": lambda: recorded(tone(9.003, RATE), RATE, "OGG"),  # its pages last for seconds
    "opus": lambda: by_ffmpeg(speech(8), "ogg", "libopus"),
    "mp3": lambda: by_ffmpeg(speech(8), "mp3", "libmp3lame"),
    "bare.mp3": lambda: by_ffmpeg(speech(4), "mp3", "libmp3lame", write_xing="0"),
    "m4a": lambda: by_ffmpeg(speech(4), "ipod", "aac"),
    "gsm.wav": lambda: recorded(speech(4), RATE, subtype="GSM610"),  # it cannot seek
}


@cache
def file_of(name):
    return FILES[name]()


def cut(file, *times, **options):
    rows = [{"audio": file, "offset": offset, "duration": duration} for offset, duration in times]
    (batch,) = plait.Loader(plait.from_rows(rows).decode_audio("audio", **TIMES, **options), len(rows))
    return batch["audio"]


@pytest.mark.parametrize("sample_rate", [None, 8000, 22_050])
@pytest.mark.parametrize("name", FILES)
def test_a_segment_has_the_samples_of_that_slice_of_the_whole(name, sample_rate, tmp_path):
    file = file_of(name)
    if name in ("m4a", "bare.mp3"):
        whole, rate = as_ffmpeg_reads(file), RATE
    else:
        with soundfile.SoundFile(io.BytesIO(file)) as sound:
            whole, rate = sound.read(sound.frames, "float32", always_2d=True).mean(1), sound.samplerate
    if sample_rate:
        whole, rate = soxr.resample(whole, rate, sample_rate), sample_rate
    end = len(whole) / rate
    times = [(None, None), (None, 0.5), (0.001, 1), (1.2345, 0.777), (2.5, None), (end - 1, 1), (end - 0.02, 0.1)]
    write(tmp_path / name, file)
    rows = plait.from_rows([{"audio": name, "offset": offset, "duration": duration} for offset, duration in times])
    listed = rows.load_files("audio", root=tmp_path).decode_audio("audio", sample_rate=sample_rate, **TIMES)
    (batch,) = plait.Loader(listed, len(times))
    tolerance = 0 if name in ("wav", "flac", "ogg", "m4a") and not sample_rate else 1e-5
    for (offset, duration), *found in zip(
        times, batch["audio"], cut(file, *times, sample_rate=sample_rate), strict=True
    ):
        expected = whole[round((offset or 0) * rate) :][: duration and round(duration * rate)]
        for samples in found:
            assert samples.shape == expected.shape and samples.dtype == np.float32
            assert np.abs(samples - expected).max() <= tolerance, (offset, duration)


def test_a_segment_may_lie_across_or_beyond_the_join_of_two_recordings():
    file, times = file_of("flac") + recorded(speech(2, 8000), 8000, "FLAC"), [(7.5, 1), (9, 0.5), (7, None)]
    whole, *found = cut(file, (None, None), *times)
    for (offset, duration), samples in zip(times, found, strict=True):
        expected = whole[round(offset * RATE) :][: duration and round(duration * RATE)]
        np.testing.assert_allclose(samples, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["flac", "m4a"])
def test_max_seconds_applies_to_the_segment(name):
    assert len(cut(file_of(name), (2, 1), max_seconds=1)[0]) == RATE
    assert len(cut(file_of("flac"), (7.5, None), max_seconds=1)[0]) == RATE // 2 + 77
    for times in (2, 1.5), (2, None):
        with pytest.raises(plait.DataError, match=r"row 1: .*more than max_seconds=1\."):
            cut(file_of(name), times, max_seconds=1)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ((7, 1.2), r"from 7.000 to 8.200 seconds passes the recording's end, at 8.005"),
        ((8.01, 0.01), "passes the recording's end, at 8.005"),
        ((500, None), "from 500.000 seconds passes the recording's end, at 8.005"),
        ((1, 0), "a segment of 0 seconds holds no sound"),
        ((-1, 1), "'offset' must be a number of seconds, 0 or more, not -1"),
        ((1, float("nan")), "'duration' must be a number of seconds"),
    ],
)
def test_a_bad_segment_is_named_with_both_places_or_replaced(times, message, tmp_path):
    write(tmp_path / "long.flac", file_of("flac"))
    table = pa.table({"audio": ["long.flac"] * 2, "offset": [7, times[0]], "duration": [1.1, times[1]]})
    pq.write_table(table, tmp_path / "m.parquet")
    rows = plait.read(tmp_path / "m.parquet")
    with pytest.raises(plait.DataError, match=f"m.parquet, row 2: cannot decode 'audio': .*{message}") as caught:
        list(rows.load_files("audio").decode_audio("audio", **TIMES))
    assert "long.flac" in str(caught.value) or "must be" in message
    with pytest.warns(UserWarning, match=message):
        served = list(rows.load_files("audio").decode_audio("audio", on_error="replace", **TIMES))
    assert [len(row["audio"]) for row in served] == [RATE + 77] * 2


@pytest.mark.parametrize("name", ["wav", "flac"])
def test_a_segment_that_a_cut_has_taken_is_an_error(name):
    with pytest.raises(plait.DataError, match="cut short"):
        cut(file_of(name)[: len(file_of(name)) * 3 // 4], (3.5 if name == "wav" else 7, 0.4))


def test_the_columns_must_exist_and_are_kept_for_the_decoder_and_the_state():
    rows = plait.from_rows([{"audio": file_of("flac"), "offset": 1, "duration": 0.5}])
    assert len(rows.decode_audio("audio", **TIMES).select_columns("audio").head(1)[0]["audio"]) == RATE // 2
    with pytest.raises(plait.ConfigError, match="needs a column 'start'"):
        rows.decode_audio("audio", offset="start")
    with pytest.raises(plait.ConfigError, match=r"offset must be a column's name, not 1\.5"):
        rows.decode_audio("audio", offset=1.5)
    state = plait.Loader(rows.decode_audio("audio", **TIMES), 1).state_dict()
    with pytest.raises(plait.StateError):
        plait.Loader(rows.decode_audio("audio"), 1).load_state_dict(state)


def test_each_file_of_a_list_may_have_its_own_times():
    (found,) = cut([file_of("flac")] * 2, ([0, 1], [0.5, 0.25]))
    assert list(map(len, found)) == [8000, 4000]


@pytest.mark.parametrize("options", [{}, {"sample_rate": 4000}, {"duration": None}])
def test_a_budget_of_samples_goes_by_the_segments(options, tmp_path):
    write(tmp_path / "a.wav", recorded(speech(0.1), RATE))
    rows = [{"audio": "a.wav", "offset": n / 1000, "duration": (1 + n % 7) / 200} for n in range(40)]
    data = plait.from_rows(rows).load_files("audio", root=tmp_path).shuffle().decode_audio("audio", **TIMES | options)
    sizes = [list(map(len, batch["audio"])) for batch in plait.Loader(data, plait.Budget(4000, by="audio"))]
    assert sum(map(len, sizes)) == 40 and all(len(each) * max(each) <= 4000 for each in sizes)
    assert sum(len(each) * max(each) for each in sizes) > 2500 * (len(sizes) - 1)
