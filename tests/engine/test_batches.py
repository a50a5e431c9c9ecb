from sdcp.engine.base import Job
from sdcp.engine.batches import batches


def test_a_long_job_is_cut_with_its_rows_and_short_ones_stay_whole():
    jobs = [Job(1, 5, [1, 2, 3], 1), Job(2, 0, list(range(9)), 3), Job(3, 0, [7, 8], 2)]
    assert list(batches(jobs, 4, 8)) == [
        [(1, 5, [1, 2, 3], 1)],
        [(2, 0, [0, 1, 2, 3], 0)],
        [(2, 4, [4, 5, 6, 7], 2)],
        [(2, 8, [8], 1), (3, 0, [7, 8], 2)],
    ]
    assert [len(batch) for batch in batches(jobs, 100, 2)] == [2, 1]
