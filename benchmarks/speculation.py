"""Times decoding with speculation on and off: on replies that quote a text, and on ordinary ones."""

import argparse
import statistics
import time
from pathlib import Path

import monojog

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a ferry.",
    "How does a bicycle stay upright?",
    "Describe the monsoon to someone who has never seen it.",
]
ROUNDS = 3


def decode_seconds(model: monojog.Model, message: str, no_speculation: bool) -> tuple[float, int]:
    """The prompt is cached first, so that only decoding is timed."""
    messages = [{"role": "user", "content": message}]
    model.chat(messages, max_tokens=1)
    start = time.perf_counter()
    reply = model.chat(messages, max_tokens=160, no_speculation=no_speculation)
    return time.perf_counter() - start, len(reply.tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="its lines make the passages to quote")
    parser.add_argument("--quant", choices=["int8", "int4"])
    arguments = parser.parse_args()
    model, lines = monojog.Model(quant=arguments.quant), arguments.text.read_text().splitlines()
    tasks = ["Repeat this text exactly", "Fix any spelling mistakes in this text, and change nothing else"]
    quoting = [f"{task}:\n\n{' '.join(lines[100 * index :][:5])}" for index, task in enumerate(tasks)]
    for name, messages in [("Quoting", quoting), ("Other replies", QUESTIONS)]:
        totals, tokens = [0.0, 0.0], 0
        for message in messages:
            rounds = [[decode_seconds(model, message, off) for off in (False, True)] for _ in range(ROUNDS)]
            for index, runs in enumerate(zip(*rounds, strict=True)):
                totals[index] += statistics.median(seconds for seconds, _ in runs)
            tokens += rounds[0][0][1]
        on, off = (tokens / total for total in totals)
        print(f"{name}: {on:.0f} tokens/s with speculation and {off:.0f} without, {on / off:.2f}x")


if __name__ == "__main__":
    main()
