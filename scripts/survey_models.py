"""Try every causal language model type with stock TRL and with rlmech, and write docs/results/models.md.

It prints rlmech's failures. Each result is cached next to its worker's log, by the versions of transformers, TRL and
torch, so an interrupted survey resumes. After a change to rlmech, name the checks to repeat:

    python scripts/survey_models.py --rerun signals rlmech --types gpt_oss mamba2
"""

import argparse
import gc
import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CHECK_NAMES = ("build", "trl", "signals", "rlmech")
LIBRARIES = ("transformers", "trl", "torch")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", nargs="+", metavar="TYPE", help="check only these model types, and write no page")
    parser.add_argument(
        "--rerun", nargs="+", default=[], choices=CHECK_NAMES, help="ignore these checks' cached results"
    )
    parser.add_argument("--timeout", type=float, default=120, help="the seconds for one check of one type")
    parser.add_argument("--memory-limit", type=int, default=8, help="the GiB that one check may allocate")
    parser.add_argument("--cache-directory", type=Path, default=ROOT / ".survey_cache")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/results/models.md")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    # Libraries read these at import. Some default configs contact the Hub, and threads do not survive a fork.
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
    os.environ["RLMECH_CACHE_DIR"] = str(arguments.cache_directory)  # keeps the parity results out of the user's cache
    from model_survey.checks import CHECKS
    from model_survey.report import format_page, list_failures
    from model_survey.workers import run_in_worker
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from rlmech.storage.atomic import write_text
    from rlmech.storage.files import read_json

    if unknown_types := set(arguments.types or ()) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        sys.exit(f"These are not causal language model types: {', '.join(sorted(unknown_types))}.")

    versions = {library: version(library) for library in LIBRARIES}
    cache_directory = arguments.cache_directory / "-".join(versions.values())
    cache_directory.mkdir(parents=True, exist_ok=True)
    for check in CHECKS.values():
        check("llama")  # the workers inherit the modules that this imports
    gc.freeze()  # otherwise each worker's garbage collection copies the pages of all these objects
    results: dict[str, dict[str, Any]] = {}
    for model_type in arguments.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        results[model_type] = {}
        for name, check in CHECKS.items():
            result_path = cache_directory / f"{model_type}.{name}.json"
            if name in arguments.rerun or not result_path.exists():
                run_in_worker(
                    partial(check, model_type), result_path, arguments.timeout, arguments.memory_limit * 2**30
                )
            results[model_type][name] = read_json(result_path)
            if "error" in results[model_type]["build"]:
                break
        print(f"{model_type}: {'; '.join(list_failures(results[model_type])) or 'no failure'}", flush=True)
    gc.unfreeze()
    if not arguments.types:
        write_text(arguments.out, format_page(results, versions))


if __name__ == "__main__":
    main()
