import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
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


def test_reinforcement_learning_trains_on_each_rollout_once_across_a_restart():
    ids, rewards, same = main_of("reinforce.py")
    assert same and len(ids) == len(set(ids)) == 240
    assert sum(rewards[-24:]) > 2 * sum(rewards[:24])


def test_jax_learns_from_numpy_batches():
    first, last = map(float, re.findall(r"\d\.\d\d", output_of("jax_bigram.py")))
    assert last < first - 2
