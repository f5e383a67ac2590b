import json
import os
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from support.pipelines import PIPELINES, STORED, expected, loader_of, numbered
from support.ranks import on_ranks, side_by_side
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import plait
from plait.torch import SingleDatasetBatchSampler, WholeState, data_parallel, gather_state

pytestmark = pytest.mark.slow


def take(loader, count):
    return [batch["id"].tolist() for batch in islice(loader, count)]


def test_importing_plait_torch_imports_no_framework_above_torch():
    code = (
        "from plait.torch import *; import sys; print({'transformers', 'accelerate', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for wrong in [(mesh,), (mesh, "data"), (mesh, "dp", "dp"), (mesh.get_group("dp"), "dp"), (None,)]:
        with pytest.raises(plait.ConfigError):
            data_parallel(*wrong)
    assert data_parallel(mesh, "dp") == data_parallel(mesh["dp"]) == data_parallel(mesh.get_group("dp"))
    assert data_parallel(mesh, "tp", "dp") == {"rank": dist.get_rank(), "world_size": 4}
    loader = loader_of("endless", **data_parallel(mesh, "dp"))
    batches = take(loader, 3)
    assert gather_state(loader) == gather_state(loader, group=mesh.get_group("dp"))
    return batches, gather_state(loader)


def test_tensor_parallel_peers_get_the_same_rows_and_gather_one_state():
    batches, states = zip(*on_ranks(4, on_a_mesh), strict=True)
    assert (batches[0], batches[2]) == (batches[1], batches[3])
    loader = loader_of("endless")
    loader.load_state_dict(json.loads(json.dumps(states[3])))
    assert side_by_side(batches[::2]) + take(loader, 3) == expected("endless", 6)


def through_dcp(folder, resume):
    batches = {}
    for kind in PIPELINES:
        loader = loader_of(kind)
        checkpoint = {"data": WholeState(loader), "weights": torch.ones(2)}
        if resume:
            dcp.load(checkpoint, checkpoint_id=folder / kind)
        batches[kind] = take(loader, 2)
        if not resume:
            dcp.save(checkpoint, checkpoint_id=folder / kind)
    return batches


def through_accelerate(folder, resume):
    batches = {}
    for kind in PIPELINES:
        accelerator = Accelerator(cpu=True)
        assert accelerator.num_processes == dist.get_world_size()
        loader, _ = accelerator.prepare(loader_of(kind), torch.nn.Linear(1, 1))
        accelerator.register_for_checkpointing(WholeState(loader))
        if resume:
            accelerator.load_state(folder / kind)
        batches[kind] = take(loader, 2)
        if not resume:
            accelerator.save_state(folder / kind)
    return batches


@pytest.mark.parametrize("run", [through_dcp, through_accelerate])
def test_a_checkpoint_of_2_ranks_goes_on_with_the_same_batches_on_3(run, tmp_path):
    runs = on_ranks(2, run, tmp_path, False), on_ranks(3, run, tmp_path, True)
    for kind in PIPELINES:
        assert [batch for ranks in runs for batch in side_by_side(r[kind] for r in ranks)] == expected(kind, 4)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_a_mix_with_another_source(tmp_path):
    def loader(*names):
        sources = {name: numbered(50 + ord(name)).repeat() for name in names}
        return plait.Loader(plait.mix(sources, dict.fromkeys(names, 1)), 4)

    before, after, direct = loader("a"), loader("a", "b"), loader("a", "b")
    take(before, 3)
    dcp.save({"data": WholeState(before)}, checkpoint_id=tmp_path)
    dcp.load({"data": WholeState(after)}, checkpoint_id=tmp_path)
    direct.load_state_dict(before.state_dict())
    assert (after.step, take(after, 3)) == (3, take(direct, 3))


@pytest.mark.parametrize("state", [{}, {"json": "{"}, {"json": "{}"}, None])
def test_a_foreign_state_is_refused(state):
    with pytest.raises(plait.StateError):
        WholeState(loader_of("sized")).load_state_dict(state)


@pytest.mark.parametrize("function", [WholeState, gather_state])
def test_only_a_loader_has_a_state_to_gather(function):
    with pytest.raises(plait.ConfigError, match="not Dataset"):
        function(numbered(3))


def sampler_in_accelerate():
    from accelerate import DataLoaderConfiguration

    def prepared(**ranks):
        sampler = SingleDatasetBatchSampler([range(8), range(4)], 4, **ranks)
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
        return accelerator.prepare(DataLoader(range(12), batch_sampler=sampler))

    with pytest.raises(plait.ConfigError, match="a second time"):
        list(prepared(**data_parallel(dist.group.WORLD)))
    loader = prepared()
    return [batch.tolist() for _ in range(2) for batch in loader]


def test_the_sampler_is_split_once_under_accelerate():
    sampler = SingleDatasetBatchSampler([range(8), range(4)], 4)
    first = list(sampler)
    sampler.set_epoch(1)
    assert side_by_side(on_ranks(2, sampler_in_accelerate)) == first + list(sampler)


def streaming_loader():
    return plait.Loader(numbered(3000).shuffle().repeat().shuffle_buffer(16), 6, format="torch")


def save_under_one_key(folder):
    loader = streaming_loader()
    batches = take(loader, 3)
    dcp.save({"loader": loader, "inner": [loader.state_dict()], "weights": torch.ones(2)}, checkpoint_id=folder)
    checkpoint = {"loader": streaming_loader().state_dict(), "inner": [streaming_loader().state_dict()]}
    dcp.load(checkpoint, checkpoint_id=folder)
    return batches, loader.state_dict(), [checkpoint["loader"], *checkpoint["inner"]]


def test_ranks_that_save_their_own_lanes_under_one_key_load_the_state_of_one_of_them(tmp_path):
    _, states, loaded = zip(*on_ranks(2, save_under_one_key, tmp_path), strict=True)
    assert states[0] != states[1] and loaded[0] == loaded[1]
    assert all(state in states for state in loaded[0])


def resume_from_one_key(folder):
    loader = streaming_loader()
    dcp.load({"loader": loader}, checkpoint_id=folder)
    return take(loader, 3)


def test_a_bare_streaming_loader_saved_on_2_ranks_under_one_key_goes_on_with_3(tmp_path):
    before = side_by_side(batches for batches, *_ in on_ranks(2, save_under_one_key, tmp_path))
    assert before + side_by_side(on_ranks(3, resume_from_one_key, tmp_path)) == take(streaming_loader(), 6)


UNDER_TORCHRUN = """
import json, os
from itertools import islice
import plait, torch.distributed as dist, torch.distributed.checkpoint as dcp

def planners():
    return [dict(vars(each)) for each in dcp.DefaultLoadPlanner.__mro__ + dcp.DefaultSavePlanner.__mro__]

def make():
    return plait.Loader(plait.from_rows({"id": range(3000)}).shuffle().repeat().shuffle_buffer(16), 6)

dist.init_process_group("gloo", f"file://{os.getcwd()}/ranks", rank=int(os.environ["RANK"]), world_size=2)
before, loader = planners(), make()
loader.skip(1)
list(islice(loader, 3))
dcp.save({"data": loader}, checkpoint_id="checkpoint")
checkpoint = {"data": make().state_dict()}
dcp.load(checkpoint, checkpoint_id="checkpoint")
with open(f"{dist.get_rank()}.json", "w") as file:
    json.dump([loader.state_dict(), checkpoint["data"], planners() == before], file)
dist.barrier()
dist.destroy_process_group()
"""


def test_under_torchrun_one_key_holds_the_state_of_one_rank_and_no_planner_is_changed(tmp_path):
    (tmp_path / "job.py").write_text(UNDER_TORCHRUN)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agent"]
    settings = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    subprocess.run([*launcher, "job.py"], cwd=tmp_path, env=os.environ | settings, check=True)
    states, loaded, same = zip(*(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)), strict=True)
    assert states[0] != states[1] and loaded[0] == loaded[1] and loaded[0] in states
    assert same == (True, True)


def save_parts_under_own_keys(folder):
    before, after, key = streaming_loader(), streaming_loader(), f"rank {dist.get_rank()}"
    list(islice(before, 3))
    dcp.save({key: before}, checkpoint_id=folder)
    dcp.load({key: after}, checkpoint_id=folder)
    return take(before, 2), take(after, 2)


def test_ranks_may_save_their_own_lanes_under_keys_of_their_own(tmp_path):
    assert all(before == after for before, after in on_ranks(2, save_parts_under_own_keys, tmp_path))


def save_whole_states(folder):
    def mixed(**weights):
        return plait.Loader(plait.mix({name: numbered(ord(name)).shuffle().repeat() for name in weights}, weights), 6)

    plain, jumped, unsized, first, changed = *map(loader_of, ["sized", "sized", "unsized"]), mixed(a=1), mixed(a=1, b=2)
    jumped.set_epoch(5)
    take(first, 2)
    steered = mixed(a=1, b=2)
    take(steered, 1)
    steered.set_weights({"a": 5, "b": 1})
    steered.skip(2)
    changed.load_state_dict(first.state_dict())
    cases = [
        (plain, lambda: loader_of("sized")),
        (jumped, lambda: loader_of("sized")),
        (unsized, lambda: loader_of("unsized")),
        (steered, lambda: mixed(a=1, b=2)),
        (changed, lambda: mixed(a=1, b=2)),
        (changed, lambda: mixed(b=1, c=1)),
    ]
    for number, (loader, fresh) in enumerate(cases):
        take(loader, 1)
        dcp.save({"loader": loader, "state": loader.state_dict()}, checkpoint_id=folder / str(number))
        direct, checkpoint = fresh(), {"loader": fresh(), "state": fresh().state_dict()}
        dcp.load(checkpoint, checkpoint_id=folder / str(number))
        direct.load_state_dict(loader.state_dict())
        assert checkpoint["state"] == loader.state_dict()
        assert take(checkpoint["loader"], 2) == take(direct, 2)


def test_a_history_that_a_fresh_loader_lacks_loads_from_one_key(tmp_path):
    on_ranks(2, save_whole_states, tmp_path)


def state_saved_by_0_2(folder, key):
    """The changelog's upgrade step."""

    def nest(values):
        if () in values:
            return values[()]
        parts = {at: nest({p[1:]: v for p, v in values.items() if p[0] == at}) for at in {p[0] for p in values}}
        return [parts[at] for at in sorted(parts)] if 0 in parts else parts

    paths = dcp.FileSystemReader(folder).read_metadata().planner_data
    flat = {name: None for name in paths if name.startswith(f"{key}.")}
    dcp.load(flat, checkpoint_id=folder)
    return nest({paths[name][key.count(".") + 1 :]: value for name, value in flat.items()})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_bare_state_in_a_checkpoint_of_0_2_is_refused_and_loads_by_the_upgrade_step(tmp_path):
    dcp.save({"data": STORED["plait.json"], "weights": torch.ones(2)}, checkpoint_id=tmp_path)
    loader = loader_of("endless")
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*data\.(setup|lanes)"):
        dcp.load({"data": loader}, checkpoint_id=tmp_path)
    with pytest.raises(plait.StateError, match=r"plait 0\.1 or 0\.2"):
        dcp.load({"data": loader}, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert loader.step == 0
    loader.load_state_dict(state_saved_by_0_2(tmp_path, "data"))
    assert take(loader, 2) == STORED["after"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_upgrade_step_gives_back_every_stored_state_and_its_history(tmp_path):
    samples = json.loads((Path(__file__).parents[1] / "samples" / "loader-v1.json").read_text())
    for number, sample in enumerate(samples.values()):
        dcp.save({"app": {"data": sample["states"][0]}}, checkpoint_id=tmp_path / str(number))
        assert state_saved_by_0_2(tmp_path / str(number), "app.data") == sample["states"][0]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_whole_state_in_a_checkpoint_of_0_2_loads_as_it_is(tmp_path):
    dcp.save({"data": {"json": json.dumps(STORED["plait.json"])}}, checkpoint_id=tmp_path)
    dcp.load({"data": WholeState(loader := loader_of("endless"))}, checkpoint_id=tmp_path)
    assert take(loader, 2) == STORED["after"]
