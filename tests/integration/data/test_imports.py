import subprocess
import sys


def test_data_and_grading_modules_do_not_import_torch():
    code = "import sys, rlmech.data.sources, rlmech.grading, rlmech.config.evaluation; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
