"""Times inspection beside a plain prefill, and its pages in Chromium. Let nothing else run meanwhile."""

import argparse
import random
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

import monojog

TOKENS = 4096
RUNS = 5

# The milliseconds from an event to the frame that shows its effect.
TIME_EVENT = """async ([selector, type]) => {
  const all = document.querySelectorAll(selector), target = all[Math.floor(all.length * Math.random())];
  const start = performance.now();
  target.dispatchEvent(new PointerEvent(type, { bubbles: true }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def seconds(call: Callable[[list[int]], object], ids: list[int]) -> float:
    """A fresh first token keeps the prefix cache out of it."""
    fresh = [random.randrange(1000, 40_000), *ids[1:]]
    start = time.perf_counter()
    call(fresh)
    return time.perf_counter() - start


def time_page(page: Page, name: str, seen: monojog.Inspection, path: Path) -> None:
    seen.html(path)
    start = time.perf_counter()
    page.goto(path.as_uri())
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    opened = time.perf_counter() - start
    page.locator('#overview[aria-busy="false"]').wait_for()
    painted = time.perf_counter() - start
    events = [("#text span", "pointerover"), ("#text span", "click"), ("#overview button", "click")]
    waits = " | ".join(
        f"{statistics.median(page.evaluate(TIME_EVENT, event) for _ in range(9)):.0f}" for event in events
    )
    print(
        f"| {name}, {len(seen.ids)} tokens | {path.stat().st_size / 1e6:.0f} | {opened:.2f} | {painted:.2f} | {waits} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"a text of at least {TOKENS} tokens")
    parser.add_argument("paragraphs", type=Path, nargs="*", help="texts whose first three lines make a paragraph")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    model = monojog.Model(arguments.model)
    ids = model.encode(arguments.text.read_text()[: 10 * TOKENS])[:TOKENS]
    last = [model.info["layers"] - 1]

    calls: list[Callable[[list[int]], object]] = [
        lambda ids: model.generate(ids, max_tokens=1),
        lambda ids: model.inspect(ids, last, [0]),
    ]
    times = [[seconds(call, ids) for call in calls] for _ in range(RUNS)]
    prefill, inspection = map(statistics.median, zip(*times, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"Prefill {prefill:.2f} s; one head {inspection:.2f} s, {inspection / prefill:.2f}x; peak {peak:.0f} MB.\n")

    print("| Page | MB | Opens, s | Overview drawn, s | Pointing, ms | Choosing a word, ms | Choosing a head, ms |")
    print("|---|---|---|---|---|---|---|")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        time_page(page, "One head", model.inspect(ids, last, [0]), Path(folder, "head.html"))
        for path in arguments.paragraphs:
            paragraph = " ".join(path.read_text().splitlines()[:3])
            time_page(page, f"All heads, {path.name}", model.inspect(paragraph), Path(folder, f"{path.stem}.html"))


if __name__ == "__main__":
    main()
