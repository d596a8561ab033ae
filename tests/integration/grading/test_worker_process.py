import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import psutil
import pytest

from rlmech.grading import Grade, Grader
from rlmech.grading.equivalence.worker_client import WorkerClient

POWER_TOWER = "9^{9^{9^{9}}}"
SIMPLE_RESPONSE = r"\boxed{\sqrt{144}}"


def list_workers():
    return {
        child for child in psutil.Process().children() if "rlmech.grading.equivalence.worker" in get_command_line(child)
    }


def get_command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def wait_for_exit(processes, timeout=5):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + timeout
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, processes))


def test_grade_times_out_in_thread_and_recovers():
    with Grader(time_limit=1) as grader, ThreadPoolExecutor() as executor:
        assert executor.submit(grader.grade, [rf"\boxed{{{POWER_TOWER}}}"], [12]).result() == [
            Grade(False, POWER_TOWER, True)
        ]
        assert grader.grade([SIMPLE_RESPONSE], [12])[0].correct


def test_grade_is_thread_safe(grader):
    def grade_square_root(number):
        return grader.grade([rf"\boxed{{\sqrt{{{number**2}}}}}"], [number + number % 2])[0].correct

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(grade_square_root, range(2, 22))) == [True, False] * 10


def test_grade_stops_at_budget_and_grades_cheap_answers_first(grader):
    assert grader.grade([SIMPLE_RESPONSE], [12])[0].correct
    responses = [*(rf"\boxed{{{POWER_TOWER} + {number}}}" for number in range(200)), SIMPLE_RESPONSE, "It is 12."]

    with patch.object(WorkerClient, "run_comparison", autospec=True, side_effect=WorkerClient.run_comparison) as spy:
        *expensive_grades, symbolic_grade, literal_grade = grader.grade(responses, [12] * 202, budget=2)

    assert spy.call_count <= 45  # the budget holds 40 minimum time slices
    assert symbolic_grade.correct and literal_grade.correct
    assert all(grade.timed_out and not grade.correct for grade in expensive_grades)
    expected = [Grade(True, r"\sqrt{144}"), Grade(False, r"\sqrt{144}")]
    assert grader.grade([SIMPLE_RESPONSE] * 2, [12, 13]) == expected


def test_grade_compares_literals_without_worker_or_budget():
    existing_workers = list_workers()
    grades = Grader().grade(
        [r"\boxed{1/2}", r"\boxed{x^2}", "It is 3.", SIMPLE_RESPONSE], [0.5, "x^2", 4, 12], budget=0
    )
    assert [(grade.correct, grade.timed_out) for grade in grades] == [
        *[(True, False), (True, False), (False, False)],
        (None, True),
    ]
    assert list_workers() <= existing_workers


def test_grader_replaces_killed_worker_and_stops_it_on_close():
    existing_workers = list_workers()
    with Grader() as grader:
        assert grader.are_equivalent("2x", "x + x")
        [first_worker] = list_workers() - existing_workers
        process_tree = [first_worker, *first_worker.children()]
        first_worker.kill()
        assert wait_for_exit(process_tree)
        assert grader.are_equivalent("2x", "x + x")
        [second_worker] = list_workers() - existing_workers
        process_tree = [second_worker, *second_worker.children()]
        assert pickle.loads(pickle.dumps(grader)).time_limit == grader.time_limit
    assert wait_for_exit(process_tree)


def test_worker_does_not_rerun_main_script_and_exits_with_its_owner(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys\n"
        "from rlmech.grading import Grader\n"
        "grader = Grader(time_limit=100)\n"
        "print(grader.are_equivalent('2x', 'x + x'), 'torch' in sys.modules, 'sympy' in sys.modules, flush=True)\n"
        f"grader.are_equivalent('12', {POWER_TOWER!r})\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as caller:
        try:
            assert caller.stdout.readline() == "True False False\n"
            process_tree = psutil.Process(caller.pid).children(recursive=True)
            time.sleep(0.3)
        finally:
            caller.kill()
    assert len(process_tree) == 2
    assert wait_for_exit(process_tree)


@pytest.mark.parametrize("template", ["{}", r"\text{{{}}}", r"\operatorname{{{}}}(1)", "x_{{{}}}", "1 + {}"])
def test_grade_does_not_execute_answer(grader, tmp_path, template):
    marker = tmp_path / "ran"
    answer = template.format(f"open({str(marker)!r}, 'w')")
    assert grader.grade([rf"\boxed{{{answer}}}"], ["x + 1"])[0].correct is False
    assert not marker.exists()
