"""A study gives the same results however it is run, stopped and resumed."""

import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
from studies import designs

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.Notice")
SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(scope="module")
def serial():
    return designs.run_study()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.jsonl"


def read_recorded_indices(path):
    return [json.loads(line)["replication"] for line in path.read_text().splitlines()[1:]]


def wait_for_records(path, record_count, is_running=lambda: True):
    deadline = time.monotonic() + 120
    while not path.exists() or path.read_text().count("\n") <= record_count:
        assert is_running() and time.monotonic() < deadline
        time.sleep(0.02)


def test_threads(serial):
    with ThreadPoolExecutor(3) as executor:
        designs.assert_studies_equal(serial, designs.run_study(executor=executor))


def test_processes(serial):
    with ProcessPoolExecutor(1, SPAWN) as executor:
        designs.assert_studies_equal(serial, designs.run_study(executor=executor))


def test_dask_cluster(serial, path):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, scheduler_kwargs=scheduler, **options) as cluster,
        Client(cluster) as client,
    ):
        executor = client.get_executor()
        designs.run_study(executor=executor, resume=path, replications=5)
        study = designs.run_study(
            executor=executor, resume=path, generate=lambda seed: designs.generate(seed)
        )
    designs.assert_studies_equal(serial, study)


def test_kill_and_resume(serial, path):
    generate = partial(designs.generate_until_stalled, path, 5)
    process = SPAWN.Process(target=designs.run_study, kwargs={"generate": generate, "resume": path})
    process.start()
    try:
        wait_for_records(path, 5, process.is_alive)
    finally:
        process.kill()
        process.join()
    assert read_recorded_indices(path) == list(range(5))
    designs.assert_studies_equal(serial, designs.run_study(resume=path))
    assert read_recorded_indices(path) == list(range(12))


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5, 0.9999])
def test_a_half_written_line_is_redone(serial, path, kept_fraction):
    designs.run_study(resume=path, replications=4)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    designs.assert_studies_equal(serial, designs.run_study(resume=path))
    assert read_recorded_indices(path) == list(range(12))
    designs.assert_studies_equal(
        designs.run_study(replications=3), designs.run_study(resume=path, replications=3)
    )


@pytest.mark.parametrize("use_threads", [0, 1])
def test_an_interrupt_stops_the_study_and_keeps_its_work(path, use_threads):
    calls = []

    def interrupt_third_call(data, seed):
        calls.append(seed)
        if len(calls) == 3:
            wait_for_records(path, 2)
            raise KeyboardInterrupt
        time.sleep(0.02)
        return designs.fit_unreliably(data, seed)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        designs.run_study(
            methods={"a": interrupt_third_call},
            resume=path,
            replications=500,
            executor=pool if use_threads else None,
        )
    assert len(calls) < 500
    assert sorted(read_recorded_indices(path)) == [0, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 6}, "seed 5, and this one has 6"),
        ({"methods": {"other": designs.fit_unreliably}}, "it has methods"),
        ({"truth": {"x": 0.5}}, "it has rows"),
        ({"level": 0.9}, "it has level"),
        ({"generate": partial(designs.generate, row_count=50)}, "other data"),
        ({"ampute": partial(designs.ampute_x, share=0.1)}, "other data"),
    ],
)
def test_another_study_is_refused(path, overrides, message):
    designs.run_study(resume=path, replications=2)
    before = path.read_bytes()
    with pytest.raises(bi.DataError, match=message):
        designs.run_study(resume=path, **overrides)
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", [b"notes", b"a,b\n1,2", b"\x80\x04\n", b"[]\n"])
def test_another_file_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(bi.DataError, match="not the record of a study"):
        designs.run_study(resume=path)
    assert path.read_bytes() == content


def test_a_damaged_line_or_missing_directory_is_named(path):
    with pytest.raises(bi.DataError, match="directory that exists"):
        designs.run_study(resume=path / "below")
    designs.run_study(resume=path, replications=2)
    path.write_text(path.read_text() + '{"replication": 2}\n')
    with pytest.raises(bi.DataError, match="Line 4"):
        designs.run_study(resume=path)
