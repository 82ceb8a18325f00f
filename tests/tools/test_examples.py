"""The examples run, and print what they should. test_ray.py runs the one that needs a cluster."""

import pytest

from tests.support.scripts import lines_of


def test_workers_in_processes_find_the_weights():
    assert lines_of("processes.py") == ["found the true weights: True"]


def test_each_request_in_an_event_loop_gets_its_own_answer():
    assert lines_of("event_loop.py") == ["answers: 0 1 2 3 4 5 6 7"]


@pytest.mark.slow
def test_ranks_of_a_torch_distributed_job_reach_each_other():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29732"
    lines = lines_of(*torchrun, "torch_distributed.py", GLOO_SOCKET_IFNAME="lo")
    assert sorted(line for line in lines if line.startswith("rank")) == [
        "rank 0 has episodes of [20, 21] steps from rank 1",
        "rank 1 has episodes of [10, 11] steps from rank 0",
    ]


def test_column_shards_are_filled_from_row_shards_and_each_byte_moves_once():
    assert lines_of("resharding.py") == [
        "every generator has its columns: True",
        "bytes moved, in models: 1.0",
    ]


@pytest.mark.slow
def test_a_second_model_gives_the_same_output():
    lines = lines_of("state_dict.py")
    assert (lines[0], lines[-1]) == ("same output before: False", "same output after: True")
