"""decode_audio."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from checker import check
from support.media import recorded, run_with_room, tone

import plait


def decoded(*cells, **options):
    (batch,) = plait.Loader(plait.from_rows({"audio": cells}).decode_audio("audio", **options), len(cells))
    return batch


@pytest.mark.parametrize(
    ("format", "subtype", "error"),
    [
        ("WAV", "FLOAT", 0),
        ("WAV", "PCM_U8", 0.01),
        ("FLAC", "PCM_24", 1e-6),
        ("AIFF", "PCM_16", 1e-4),
        ("OGG", "VORBIS", 0.02),
        ("OGG", "OPUS", 0.02),
        ("MP3", "MPEG_LAYER_III", 0.02),
    ],
)
def test_a_recording_gives_its_samples_and_its_rate(format, subtype, error):
    batch = decoded(recorded(tone(1, 16_000), 16_000, format, subtype=subtype))
    assert batch["audio"][0].dtype == np.float32 and batch["audio_sample_rate"].tolist() == [16_000]
    assert np.abs(batch["audio"][0] - tone(1, 16_000)).mean() <= error


def test_channels_are_averaged():
    (samples,) = decoded(recorded(np.stack([tone(), 0 * tone()], 1), subtype="FLOAT"))["audio"]
    assert samples.dtype == np.float32 and np.array_equal(samples, tone() / 2)


def test_resampling_keeps_the_pitch_and_removes_what_the_rate_cannot_hold():
    files = [recorded(tone(1, rate), rate) for rate in (8000, 16_000, 44_100)]
    batch = decoded(*files, recorded(tone(1, 44_100, 12_000), 44_100), recorded(tone(0)), sample_rate=16_000)
    *tones, high, empty = batch.pop("audio")
    assert not batch and not len(empty) and np.abs(high[100:-100]).max() < 0.01
    assert all(np.abs(each - tone(1, 16_000))[100:-100].max() < 0.01 for each in tones)


def test_cells_may_be_paths_and_lists(tmp_path):
    (tmp_path / "a.flac").write_bytes(recorded(tone(), format="FLAC"))
    cells = [{"bytes": None, "path": str(tmp_path / "a.flac")}, {"bytes": recorded(tone(1, 100), 100), "path": None}]
    batch = decoded(cells, [], None)
    assert [each.shape for each in batch["audio"][0]] == [(800,), (100,)] and batch["audio"][1:] == [[], None]
    assert batch["audio_sample_rate"] == [[8000, 100], [], None]


@pytest.mark.slow
def test_batches_are_the_same_on_any_ranks_and_after_any_resume():
    rows = plait.from_rows({"audio": [recorded(tone(0.002 * (1 + n % 5), hertz=100 + n)) for n in range(60)]})
    assert check(rows.shuffle().repeat().decode_audio("audio", sample_rate=4000), 24, count=4)
    assert check(rows.decode_audio("audio").group_by_length(column="audio", batches=2), 24)


def test_recordings_are_padded_and_cached_from_a_recipe(tmp_path):
    pq.write_table(pa.table({"audio": [recorded(tone(0.1)), recorded(tone(0.2))]}), tmp_path / "a.parquet")
    steps = "[{decode_audio: {column: audio, sample_rate: 4000}}, {cache: kept}]"
    (tmp_path / "r.yaml").write_text(f"global_batch_size: 2\ncollate: pad\nsource: {{path: a.parquet, steps: {steps}}}")
    (batch,) = plait.load(tmp_path / "r.yaml")
    assert (batch["audio"].shape, batch["audio"].dtype) == ((2, 800), np.float32)
    assert batch["audio"][0, :400].any() and not batch["audio"][0, 400:].any()


WAV, FLAC = recorded(tone(1)), recorded(tone(1), format="FLAC")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (WAV[:9000], "cut short: it has 8,956 of its 16,000 bytes"),
        *((recorded(tone(1), format=format)[:9000], "cut short") for format in ("AIFF", "RF64", "W64", "AU")),
        (FLAC[: len(FLAC) * 2 // 3], "damaged"),
        (FLAC[:22] + bytes(4) + FLAC[26:], "does not say how long"),
        (b"<html>404</html>", "no format"),
        (None, "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_recording_is_named_or_replaced(cell, message):
    with pytest.raises(plait.DataError, match=f"row 2: cannot decode 'audio': .*{message}"):
        decoded(WAV, cell)
    with pytest.warns(UserWarning, match=f"row 2: .*{message}"):
        assert list(map(len, decoded(WAV, cell, on_error="replace")["audio"])) == [8000, 8000]


def test_a_wav_file_that_was_written_to_a_pipe_is_whole():
    assert len(decoded(WAV[:4] + b"\xff" * 4 + WAV[8:40] + b"\xff" * 4 + WAV[44:])["audio"][0]) == 8000


def test_the_length_limit_is_exact_and_adjustable():
    assert len(decoded(WAV, max_seconds=1)["audio"][0]) == 8000
    with pytest.raises(plait.DataError, match=r"lasts 1\.0 seconds, more than max_seconds=0\.99"):
        decoded(WAV, max_seconds=0.99)
    with pytest.raises(plait.DataError, match="10,000 samples in its 10 channels"):
        decoded(recorded(np.zeros((1000, 10)), 10**6), max_seconds=0.01)


@pytest.mark.slow
def test_a_long_recording_is_refused_from_its_header_under_a_cap_on_memory(tmp_path):
    with soundfile.SoundFile(tmp_path / "long.flac", "w", 16_000, 1) as file:
        for _ in range(60):
            file.write(np.zeros(60 * 16_000, np.int16))
    (tmp_path / "good").write_bytes(WAV)
    setup = """import plait
def first(path, **options):
    try:
        return plait.from_rows([{"audio": {"path": path}}]).decode_audio("audio", **options).head(1)
    except (plait.DataError, MemoryError) as error:
        return repr(error)
first("good")"""
    code = "print(first('long.flac'))\nprint(first('long.flac', max_seconds=4000))"
    refused, allowed = run_with_room(setup, code, 150, tmp_path).splitlines()
    assert "3,600.0 seconds, more than max_seconds=600" in refused and "MemoryError" in allowed


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sample_rate": 0}, "sample_rate must"), ({"max_seconds": 0}, "max_seconds must"), ({}, "would overwrite")],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.from_rows({"audio": [WAV], "audio_sample_rate": [1]}).decode_audio("audio", **options)


@pytest.mark.parametrize("between", ["nothing", "map", "cache"])
def test_decoded_recordings_stay_apart_through_pack(tmp_path, between):
    cells = [recorded(tone(1)[:count]) for count in (3, 5)]
    rows = plait.from_rows({"input_ids": [[1], [2, 2]], "audio": cells}).decode_audio("audio", sample_rate=8000)
    rows = rows.map(dict) if between == "map" else rows.cache(tmp_path) if between == "cache" else rows
    [batch] = plait.Loader(rows.pack(4, method="best_fit", overflow="drop", pad_id=0, carry="audio"), 1, lanes=1)
    assert sorted((each.shape, each.dtype) for each in batch["audio"][0]) == [((3,), np.float32), ((5,), np.float32)]


def test_a_bad_recording_in_a_packed_row_gets_advice_that_can_be_followed():
    rows = plait.from_rows({"input_ids": [[1], [2]], "audio": [WAV, b"404"]})
    with pytest.raises(plait.DataError, match=r"any document in this packed row\. `plait verify` names which"):
        rows.pack(2, method="best_fit", overflow="drop", pad_id=0, carry="audio").decode_audio("audio").head()
