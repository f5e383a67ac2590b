"""Delta tables, against deltalake's own writer and reader. That package needs Python 3.11, so none of this is core."""

import datetime
import json
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from support.files import batches, rows, sample, state_of

import plait

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]

AS_STORED = {"table_log": False}


@pytest.fixture
def delta(tmp_path, monkeypatch):
    import deltalake

    monkeypatch.chdir(tmp_path)
    return deltalake


def by_id(found):
    return sorted(found, key=lambda row: row["id"])


def live(delta, **options):
    return by_id(delta.DeltaTable("d/t", **options).to_pyarrow_table(engine="datafusion").to_pylist())


def partitioned(delta):
    langs, day = ["en", "a b/%é", None], datetime.date(2024, 2, 29)
    table = pa.Table.from_pylist([{"lang": langs[row["id"] % 3], **row, "_day": day} for row in sample(30)])
    delta.write_deltalake("d/t", table.drop_columns("_day"), partition_by=["lang"])
    delta.DeltaTable("d/t").delete("id < 6")
    return table


def test_the_rows_are_those_of_deltalake_through_every_kind_of_change(delta):
    partitioned(delta)
    wider = pa.table({"id": [40], "lang": ["en"], "text": ["new"], "at": [datetime.datetime(2024, 1, 1)]})
    changes = [
        lambda table: table.update(new_values={"text": "changed"}, predicate="id = 9"),
        lambda table: table.create_checkpoint(),
        lambda table: delta.write_deltalake(table, wider, mode="append", schema_mode="merge"),
        lambda table: table.alter.add_columns([delta.Field("score", "double")]),
        lambda table: table.optimize.compact(),
        lambda table: delta.write_deltalake(
            table, wider, mode="overwrite", schema_mode="overwrite", partition_by="lang"
        ),
    ]
    for change in changes:
        change(delta.DeltaTable("d/t"))
        assert by_id(rows("d/t")) == live(delta)
        assert plait.read("d/t").schema.names == list(live(delta)[0])
    for version in 0, 3:
        assert by_id(rows("d/t", format_options={"version": version})) == live(delta, version=version)


def test_partition_columns_have_their_types_and_can_be_read_alone(delta):
    table = partitioned(delta).append_column("n", pa.array([7] * 30, pa.int16()))
    delta.write_deltalake("d/u", table, partition_by=["n", "_day"])
    delta.write_deltalake("d/u", table.slice(0, 0), mode="append")
    assert by_id(rows("d/u")) == by_id(rows("d/u*")) == table.to_pylist()
    assert batches(plait.read("d/u", columns=["n"]).shuffle()) == [{"n": [7] * 30}]


def test_a_path_above_or_inside_a_table_gives_only_live_rows(delta, monkeypatch):
    partitioned(delta)
    for path in "d", "d/t/", "d/*", "d/t/*", "d/**/*.parquet", Path("d/t").absolute():
        assert by_id(rows(path)) == live(delta)
    english = [row for row in live(delta) if row["lang"] == "en"]
    assert by_id(rows("d/t/lang=en")) == by_id(rows("d/t/lang=e*/*.parquet")) == english
    assert by_id(rows("d/t/*e[ln]*")) == english
    monkeypatch.chdir("d/t/lang=en")
    assert by_id(rows(".")) == english


def test_a_list_with_removed_files_is_refused_until_they_are_meant(delta, monkeypatch):
    partitioned(delta)
    files = sorted(Path("d/t").glob("*/*.parquet"))
    for listed in files, iter(files):
        with pytest.raises(plait.ConfigError, match=r'does not hold .* at version 1.*"version": 0.*"table_log": False'):
            plait.read(listed)
    assert len(rows(files, format_options=AS_STORED)) == 30 + 24
    old = [file for file in files if min(row["id"] for row in rows(file)) < 6]
    assert len(rows(old, format_options={"version": 0})) == 30
    assert by_id(rows(set(files) - set(old))) == live(delta)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(plait.ConfigError, match=r'plait\[delta\].*"table_log": False'):
        plait.read(files)
    assert len(rows(old, format_options=AS_STORED)) == 30


def test_a_table_at_the_root_of_an_archive_gives_only_live_rows(delta):
    delta.write_deltalake("t", pa.table({"id": range(4)}))
    delta.DeltaTable("t").delete("id < 2")
    shutil.make_archive("t", "zip", "t")
    assert rows("zip://*.parquet::t.zip") == [{"id": 2}, {"id": 3}]
    with pytest.raises(plait.ConfigError, match="does not hold"):
        plait.read([f"zip://{file.name}::t.zip" for file in Path("t").glob("*.parquet")])


def test_a_state_and_a_catalog_are_refused_after_a_change_and_load_as_the_error_says(delta):
    partitioned(delta)
    before = plait.read("d/t")
    before.save_catalog("saved")
    with_deleted = state_of(plait.read(Path("d/t").glob("*/part-*"), format_options=AS_STORED))
    with pytest.raises(plait.StateError, match='"table_log": False'):
        plait.Loader(before, 8).load_state_dict(with_deleted)
    assert state_of(plait.read("d/t", format_options=AS_STORED)) == with_deleted
    delta.DeltaTable("d/t").delete("id = 9")
    with pytest.raises(plait.DataError, match=r'does not describe.*at version 2.*{"version": '):
        plait.read("d/t", catalog="saved")
    with pytest.raises(plait.StateError, match=r'at version 2.*{"version": '):
        plait.Loader(plait.read("d/t"), 8).load_state_dict(state_of(before))
    again = plait.read("d/t", catalog="saved", format_options={"version": 1})
    assert (state_of(again), list(again)) == (state_of(before), list(before))


@pytest.mark.parametrize(
    ("features", "configuration", "named"),
    [
        (["deletionVectors"], {}, "deletionVectors"),
        (["columnMapping"], {"delta.columnMapping.mode": "name"}, "columnMapping"),
        (None, {"delta.columnMapping.mode": "name"}, "columnMapping"),
        (["fromTheFuture"], {}, "fromTheFuture"),
    ],
)
def test_a_feature_that_plait_does_not_apply_is_refused(delta, features, configuration, named):
    delta.write_deltalake("d/t", pa.table({"id": [1]}), configuration=configuration)
    if features:
        protocol = {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": features,
            "writerFeatures": features,
        }
        Path(f"d/t/_delta_log/{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(plait.PlaitError, match=f"The Delta table .*{named}"):
        plait.read("d/t")


def test_what_is_wrong_with_a_table_is_named(delta, monkeypatch):
    partitioned(delta)
    for version, message in (9, "log that cannot be read"), ("latest", "whole number"):
        with pytest.raises(plait.PlaitError, match=message):
            plait.read("d/t", format_options={"version": version})
    lost = next(Path(uri) for uri in delta.DeltaTable("d/t").file_uris() if "lang=en" in uri)
    lost.unlink()
    with pytest.raises(plait.DataError, match=f"{lost.name} at version 1, but it is missing"):
        plait.read("d/t")
    delta.DeltaTable("d/t").delete()
    with pytest.raises(plait.ConfigError, match="still holds"):
        plait.read("d/t")
    Path(f"d/t/_delta_log/{2:020}.json").write_text('{"remove": {"pa')
    with pytest.raises(plait.DataError, match="log that cannot be read"):
        plait.read("d/t")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(plait.ConfigError, match=r"holds a Delta table.*plait\[delta\]"):
        plait.read("d/t")
