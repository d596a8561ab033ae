"""Benchmark of the time to write the viewer page, and to load it in headless Chromium."""

import shutil
import time
from typing import Any

import numpy as np

from rlmech.data.writers import write_rows
from rlmech.reports.viewer import create_viewer_page

from .options import Options
from .report import Result

LAYERS = 28
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SENTENCE = "Wait, so the sum of the first {} terms is what the problem asks for, and I should check that once more. "
PAINTED = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def build_scored_row(number: int, steps: int) -> dict[str, Any]:
    """Build a synthetic row with the columns that `rlmech score` writes, and about 50 tokens a step."""
    random = np.random.default_rng(number)
    texts = [2 * SENTENCE.format(step) + "\n\n" for step in range(steps)]
    attended = [random.permutation(step)[:5].tolist() for step in range(steps)]
    return {
        "prompt": f"Problem {number}",
        "response": "".join(texts),
        **{name: random.random() for name in ("reasoning_score", "cv_score", "attention_score", "pcc", "risk")},
        "overthinking_threshold": 4.8,
        "step_texts": texts,
        **{name: (5 * random.random(steps)).tolist() for name in ("step_scores", "step_perplexity", "step_entropy")},
        "step_marks": random.choice([None, "shallow", "overthinking"], steps, p=[0.7, 0.25, 0.05]).tolist(),
        "attended_steps": attended,
        "attended_weights": [(random.random(len(earlier)) / 100).tolist() for earlier in attended],
        "attention_entropy": (4 * random.random((LAYERS, steps))).round(4).tolist(),
    }


def measure_viewer(_: str, options: Options) -> Result:
    from playwright.sync_api import sync_playwright  # a development extra, which `build_scored_row` does without

    if not (chromium := shutil.which("chromium")):
        raise SystemExit("chromium is not on PATH.")
    source, out = options.directory / "scored.jsonl", options.directory / "view.html"
    write_rows(source, (build_scored_row(number, options.steps) for number in range(options.rows)))
    start = time.perf_counter()
    create_viewer_page(source, out, limit=options.rows)
    written = f"wrote {out.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - start:.1f} s"
    seconds, requests = [], set()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for _ in range(1 + options.repeats):
            page = browser.new_page()
            page.on("request", lambda request: requests.add(request.url))
            start = time.perf_counter()
            page.goto(out.as_uri())
            page.evaluate(PAINTED)
            seconds.append(time.perf_counter() - start)
            assert page.locator("#list button").count() == options.rows and page.locator("#steps td").count()
            page.close()
    return {"seconds": seconds, "notes": [f"{written}; the page made {len(requests - {out.as_uri()})} requests"]}
