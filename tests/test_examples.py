import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.docs import ROOT, samples
from support.ranks import on_ranks

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def main_of(name, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return runpy.run_path(str(EXAMPLES / name))["main"](*args)


def output_of(name, *args):
    command, environment = [sys.executable, EXAMPLES / name, *args], os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.check_output(command, env=environment, text=True, timeout=900)


def test_pretraining_killed_on_2_ranks_and_resumed_on_3_equals_a_run_on_1(tmp_path):
    output = output_of("resume.py", tmp_path / "resume.svg")
    assert "2 rank(s): steps 1 to 55, then SIGKILL\n3 rank(s): steps 41 to 120\n" in output
    assert float(re.search(r"at 120 of 120 steps; the losses differ by at most (\S+)\.", output)[1]) < 1e-3
    assert "3 ranks, resumed" in (tmp_path / "resume.svg").read_text()


def test_a_spike_is_traced_to_its_shard_and_the_run_goes_on_without_it_on_other_ranks():
    output = output_of("steer.py")
    assert "whose prose came from 1.jsonl.\nResumed at step 40 on 3 ranks, and served 0 pieces" in output
    assert f"{12 * (50 * 32 + 20 * 64):,} different tokens of {12 * (50 * 32 + 20 * 64):,}." in output
    assert "has 50% of" not in output


def test_chat_fine_tuning_evaluates_exactly_on_2_ranks_and_resumes_to_the_same_loss_on_3(tmp_path):
    first, _ = on_ranks(2, main_of, "chat.py", str(tmp_path))
    assert first["chats evaluated"] == 37
    assert first["loss after"] == pytest.approx(first["loss after, one chat at a time"], 1e-5)
    assert first["loss after"] < first["loss before"] - 1
    shutil.rmtree(tmp_path / "checkpoint-40")
    assert on_ranks(3, main_of, "chat.py", str(tmp_path))[0] == pytest.approx(first, 1e-4)


def test_retrieval_learns_from_page_images_in_batches_of_one_source_and_distinct_pages():
    before, after, batches, repeats = main_of("retrieval.py")
    assert set(batches) == {"asyncio", "email", "logging", "unittest"}
    assert after < 0.8 * before and repeats == 0


def test_reinforcement_learning_killed_on_2_ranks_with_rollouts_in_flight_finishes_each_ticket_once_on_3(tmp_path):
    launch, logs = runpy.run_path(str(EXAMPLES / "launch.py"))["launch"], {}
    for ranks, options in (2, ["--kill-at=7"]), (3, []):
        launch(ranks, tmp_path, [EXAMPLES / "reinforce.py", tmp_path, *options], killed=bool(options))
        files = (tmp_path / f"rank-{rank}-of-{ranks}.jsonl" for rank in range(ranks))
        logs[ranks] = list(zip(*(map(json.loads, file.read_text().splitlines()) for file in files), strict=True))
    rounds = logs[2] + logs[3]
    assert [each[0]["round"] for each in rounds] == list(range(16)) and len(logs[2]) == 7

    in_flight = logs[2][-1][0]["open"]
    assert in_flight and logs[3][0][0]["taken"][: len(in_flight)] == in_flight
    finished, spreads = [], []
    for ranks in rounds:
        trained = Counter(ticket for rank in ranks for step in rank["steps"] for ticket in step["tickets"])
        assert list(trained.values()) == [4] * 6
        assert [[len(step["tickets"]) for step in rank["steps"]] for rank in ranks] == [[12 // len(ranks)] * 2] * len(
            ranks
        )
        assert len({rank["policy"] for rank in ranks}) == 1
        tokens = np.array([[step["tokens"] for step in rank["steps"]] for rank in ranks])
        spreads += list(np.ptp(tokens, axis=0))
        finished += [*trained, *ranks[0]["dropped"]]
    assert np.mean(spreads) < 2

    firsts = [ranks[0] for ranks in rounds]
    taken = Counter(ticket for each in firsts for ticket, _ in each["taken"])
    assert sorted(finished + [ticket for ticket, _ in firsts[-1]["open"]]) == list(range(len(taken)))
    assert any(each["stale"] for each in firsts) and any(each["dropped"] for each in firsts)
    assert firsts[-1]["reward"] > 2 * firsts[0]["reward"]
    solved = {row for each in firsts[:12] for row in each["solved"]}
    later = [row in solved for each in firsts[12:] for ticket, row in each["taken"] if taken[ticket] == 1]
    assert np.mean(later) < 0.5 * len(solved) / 60


def reinforce_a_solved_task(folder):
    example = runpy.run_path(str(EXAMPLES / "reinforce.py"))
    job = example["Job"](folder)
    job.policy.weight.data[[0, 1, 2], [1, 2, 0]] = 100
    job.save()
    with mock.patch("builtins.print") as printed:
        example["main"](folder, 16, None)
    return printed.call_args.args[0]


def test_reinforcement_learning_ends_when_every_prompt_is_solved(tmp_path):
    said = "Round 0: there is nothing left to learn, at a reward of 1.00"
    assert on_ranks(1, reinforce_a_solved_task, tmp_path) == [said]


def guide_on_ranks(folder, rounds):
    os.chdir(folder)
    loop = "Hand out the prompts", "Sample, drop and refill", "Train on equal steps", "Run and resume"
    code, names = "\n".join(samples(ROOT / "docs/reinforcement-learning.md", *loop)), {}
    with mock.patch("torch.distributed.init_process_group"):  # the ranks have met already
        exec(code.replace("ROUNDS = 5", f"ROUNDS = {rounds}"), names)
    return names["first_round"], names["policy"].weight.tolist(), names["pool"].state_dict()


def test_the_guide_s_reinforcement_learning_runs_on_2_ranks_and_goes_on_with_3(tmp_path):
    before, after = on_ranks(2, guide_on_ranks, tmp_path, 2), on_ranks(3, guide_on_ranks, tmp_path, 4)
    assert before == before[:1] * 2 and after == after[:1] * 3
    assert (before[0][0], after[0][0]) == (0, 2) and after[0][1] != before[0][1]


def test_jax_learns_from_numpy_batches():
    first, last = map(float, re.findall(r"\d\.\d\d", output_of("jax_bigram.py")))
    assert last < first - 2
