"""decode_audio."""

import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from checker import check
from support.media import as_ffmpeg_reads, by_ffmpeg, listed_suffixes, recorded, run_with_room, tone
from support.servers import Web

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
        (WAV[:9000], "cut short: it has 9,000 of at least 16,044 bytes"),
        (WAV[:36] + b"LIST" + struct.pack("<I", 3004) + b"INFO" + b"ICMT\2\0\0\0a\0" * 300 + WAV[36:9000], "cut short"),
        (FLAC[: FLAC.rindex(b"\xff\xf8")], "cut short"),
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


# Loud noise and then a tone, so that an encoder's first frames are far larger than the others.
SOUND = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype(np.float32), tone(2.5, 16_000)])
BARE = {"write_xing": "0", "id3v2_version": "0"}
FILES = {
    **{name: recorded(SOUND, 16_000, name.upper()) for name in ("wav", "flac", "aiff", "au", "caf", "w64", "rf64")},
    **{name: recorded(SOUND, 16_000, name.upper()) for name in ("nist", "ogg", "mp3")},
    "opus": by_ffmpeg(SOUND, "opus", "libopus", 48_000),
    "oga": by_ffmpeg(SOUND, "oga", "flac"),
    "m4a": by_ffmpeg(SOUND, "ipod", "aac"),
    "aac": by_ffmpeg(SOUND, "adts", "aac"),
    "wma": by_ffmpeg(SOUND, "asf", "wmav2"),
    "webm": by_ffmpeg(SOUND, "webm", "libopus", 48_000),
    "tagged.mp3": by_ffmpeg(SOUND, "mp3", "libmp3lame") + b"TAG" + bytes(125),
    "bare.mp3": by_ffmpeg(SOUND, "mp3", "libmp3lame", **BARE),
    "variable.mp3": by_ffmpeg(SOUND, "mp3", "libmp3lame", vbr=True, **BARE),
    "variable-mp3.wav": by_ffmpeg(SOUND, "wav", "libmp3lame", vbr=True),
    "fragments.m4a": by_ffmpeg(SOUND, "ipod", "aac", movflags="empty_moov", frag_duration="500000"),
}


def samples_of(file, **options):
    return decoded(file, **options)["audio"][0]


def test_every_suffix_that_a_folder_lists_is_decoded(tmp_path):
    suffixes = listed_suffixes("audio")
    for suffix in suffixes:
        (tmp_path / f"{suffix}.{suffix}").write_bytes(FILES[{"aif": "aiff", "sph": "nist"}.get(suffix, suffix)])
    (batch,) = plait.Loader(plait.read(tmp_path).decode_audio("audio"), len(suffixes))
    assert len(batch["audio"]) == len(suffixes) > 10 and all(abs(len(each) - 48_000) < 2000 for each in batch["audio"])


@pytest.mark.parametrize("name", FILES)
def test_a_recording_is_what_ffmpeg_reads_and_two_that_were_joined_are_both(name):
    ours, theirs = samples_of(FILES[name]), as_ffmpeg_reads(FILES[name])
    assert abs(len(ours) - len(theirs)) <= 256 * (name == "ogg")  # some versions of FFmpeg keep Vorbis' padding
    assert np.abs(ours[10_000:47_000] - theirs[10_000:47_000]).mean() < 0.002
    joined = samples_of(FILES[name] * 2)
    assert len(joined) == 2 * len(ours) and np.abs(joined[-9000:] - ours[-9000:]).mean() < 0.01


def test_libsndfile_alone_would_shorten_the_mp3_of_variable_rate(tmp_path):
    (tmp_path / "a.mp3").write_bytes(FILES["variable.mp3"])
    assert len(soundfile.read(tmp_path / "a.mp3")[0]) < len(SOUND) <= len(samples_of(FILES["variable.mp3"]))


@pytest.mark.parametrize("format", ["MP3", "OGG"])
def test_joined_recordings_of_two_rates_get_the_first_or_the_one_asked_for(format):
    file = recorded(tone(1, 16_000), 16_000, format) + recorded(np.stack([tone(2)] * 2, 1), 8000, format)
    assert np.abs(samples_of(file) - tone(3, 16_000)).mean() < 0.02
    assert np.abs(samples_of(file, sample_rate=4000) - tone(3, 4000)).mean() < 0.02


PLAIN = {"wav", "aiff", "au", "caf", "w64", "rf64", "nist"}  # where zeros are silence
LIVE = by_ffmpeg(SOUND, "webm", "libopus", 48_000, live="1")  # without sizes or a duration, as a browser records it


@pytest.mark.parametrize("name", [*sorted(FILES.keys() - PLAIN), "live"])
def test_a_recording_with_zeros_in_place_of_its_end_or_its_middle_is_an_error(name):
    file = FILES.get(name, LIVE)
    at, hole = len(file) // 3 + 100, 3300 if name == "wma" else 1000
    for wiped in file[:at].ljust(len(file), b"\0"), file[:at] + bytes(hole) + file[at + hole :]:
        with pytest.raises(plait.DataError, match=r"damaged|cut short"):
            decoded(wiped)


def test_a_recording_with_a_pause_or_of_silence_is_whole():
    import av

    file = io.BytesIO()
    with av.open(file, "w", "matroska", container_options={"live": "1"}) as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        for second in 0, 1, 9:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 8000, 8000 * second
            container.mux(stream.encode(frame))
    silent = [by_ffmpeg(0 * SOUND, *each) for each in [("asf", "wmav2"), ("oga", "flac"), ("mp3", "libmp3lame")]]
    assert all(len(samples_of(each)) >= 24_000 for each in [file.getvalue(), LIVE, LIVE + bytes(999), *silent])


@pytest.mark.parametrize("name", FILES)
def test_a_cut_recording_is_an_error(name):
    file = FILES[name]
    for size in len(file) // 3 + 5, len(file) - 700:
        with pytest.raises(plait.DataError, match="cut short"):
            decoded(file[:size])


def test_a_cut_between_two_frames_or_a_hole_is_an_error_where_it_can_be_told():
    ogg, mp3, bare, m4a = (FILES[name] for name in ("ogg", "tagged.mp3", "bare.mp3", "fragments.m4a"))
    frame = 216  # bytes, at 48 kbit/s and 16 kHz
    for file, message in [
        (ogg[: ogg.rindex(b"OggS")], "none is marked as the last"),
        (ogg[: ogg.rindex(b"OggS")] + ogg, "damaged"),
        (mp3[: -128 - 10 * frame], r"has \d+ of its \d+ frames"),
        (bare[:5000] + bytes(2000) + bare[7000:], "the sound is missing"),
        (m4a[: m4a.rindex(b"mdat") + 4], "cut short"),
    ]:
        with pytest.raises(plait.DataError, match=message):
            decoded(file)


@pytest.mark.parametrize("name", ["mp3", "bare.mp3", "flac", "ogg", "wav", "webm", "wma"])
def test_tags_and_padding_around_a_recording_are_harmless(name):
    noise = np.random.default_rng(0).bytes(2**14)  # like a cover picture
    id3 = b"ID3\3\0\0\0\1\0\0" + noise
    for file in id3 + FILES[name], FILES[name] + b"APETAGEX" + noise + b"TAG" + bytes(125), FILES[name] + bytes(999):
        assert np.array_equal(samples_of(file), samples_of(FILES[name]))


def test_an_mp3_of_a_free_bit_rate_or_with_a_misstated_tag_is_whole():
    bare = FILES["bare.mp3"]
    free = bytearray(bare)
    free[2::216] = bytes(byte & 15 for byte in bare[2::216])  # no frame names its rate
    for file in bytes(free), b"ID3\3\0\0\0\0\0\2longer" + bare:
        assert np.array_equal(samples_of(file), samples_of(bare))


@pytest.mark.parametrize(
    "file",
    [
        WAV[:4] + b"\xff" * 4 + WAV[8:40] + b"\xff" * 4 + WAV[44:],
        WAV[:4] + struct.pack("<I", 36) + WAV[8:40] + bytes(4) + WAV[44:],
        (RF64 := recorded(tone(1), format="RF64"))[:20] + bytes(24) + RF64[44:],
        FLAC[:22] + bytes(4) + FLAC[26:],
    ],
    ids=["wav", "wav-of-zero", "rf64", "flac"],
)
def test_a_file_that_was_written_to_a_pipe_is_whole(file):
    assert np.abs(samples_of(file) - tone(1)).max() < 1e-4


def test_a_playlist_opens_no_other_file_or_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.aac").write_bytes(FILES["aac"])
    with Web() as web:
        web.files["a.aac"] = FILES["aac"]
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{web.address}/a.aac\n#EXT-X-ENDLIST\n"
        for text in "ffconcat version 1.0\nfile a.aac\n", playlist:
            with pytest.raises(plait.DataError, match="no format of sound"):
                decoded(text.encode())
        assert not web.requests


@pytest.mark.parametrize("name", ["m4a", "aac", "variable.mp3"])
def test_the_length_limit_holds_for_ffmpeg_and_for_joined_recordings(name):
    assert len(samples_of(FILES[name], max_seconds=3.2))
    for file, seconds in (FILES[name], 1.5), (FILES[name] * 2, 3.2):
        with pytest.raises(plait.DataError, match=f"more than max_seconds={seconds}"):
            decoded(file, max_seconds=seconds)
    with pytest.raises(plait.DataError, match="more than 1,000 recordings"):
        decoded(recorded(tone(0)) * 1001)


@pytest.mark.parametrize("format", ["numpy", "arrow", "python"])
def test_recordings_of_two_rates_are_never_one_array(format):
    rows = plait.from_rows({"audio": [recorded(tone(0.1, rate), rate) for rate in (16_000, 48_000)]})
    for dataset in rows.decode_audio("audio"), rows.decode_audio("audio").select_columns("audio"):
        with pytest.raises(plait.DataError, match=r"16,000 Hz.*Pass sample_rate"):
            list(plait.Loader(dataset, 2, collate=plait.Pad(), format=format))
    for dataset in rows.decode_audio("audio", sample_rate=16_000), rows.take(1).repeat(2).decode_audio("audio"):
        (batch,) = plait.Loader(dataset.select_columns("audio"), 2, collate=plait.Pad())
        assert batch["audio"].shape == (2, 1600)


def test_the_length_limit_is_exact_and_adjustable():
    assert len(decoded(WAV, max_seconds=1)["audio"][0]) == 8000
    with pytest.raises(plait.DataError, match=r"lasts at least 1\.00 seconds, more than max_seconds=0\.99"):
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
    assert "3,600.00 seconds, more than max_seconds=600" in refused and "MemoryError" in allowed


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
