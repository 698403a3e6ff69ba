"""What `make gpu-check` leaves: results.jsonl and log.txt, which only grow, and report.txt, which is made from them."""

import json
import os
import time
from collections import Counter, defaultdict
from pathlib import Path

FOLDER_VARIABLE = "GPU_CHECK_RESULTS"
BASELINE = "bf16"
_CELL = 25
_MOST_LISTED = 15


class Results:
    """Any number of processes may add to them."""

    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[FOLDER_VARIABLE])
        self._entries = self.folder / "results.jsonl"
        self._log = self.folder / "log.txt"

    @classmethod
    def start(cls, folder):
        folder.mkdir(parents=True, exist_ok=True)
        results = cls(folder)
        results._entries.write_text("")
        results._log.write_text("")
        return results

    def add(self, kind, **fields):
        _append(self._entries, json.dumps({"kind": kind, "at": round(time.time(), 1), **fields}) + "\n")

    def add_speed(self, table, row, column, seconds, nbytes=None):
        """`nbytes` are those that the work cannot avoid reading, where memory is its limit."""
        self.add("speed", table=table, row=row, column=column, seconds=seconds, bytes=nbytes)

    def copy_to_log(self, job, lines):
        for line in lines:
            _append(self._log, f"[{job}] {line.rstrip()}\n")

    def end_of_log(self, job):
        prefix = f"[{job}] "
        lines = [line for line in self._log.read_text(errors="replace").splitlines() if line.startswith(prefix)]
        return lines[-1].removeprefix(prefix) if lines else ""

    def of_kind(self, kind):
        *whole_lines, _ = self._entries.read_text().split("\n")
        return [entry for entry in map(json.loads, whole_lines) if entry["kind"] == kind]

    def count(self, kind):
        return len(self.of_kind(kind))

    def unstarted_tests(self):
        collected = max((entry["count"] for entry in self.of_kind("collected")), default=0)
        return collected - self.count("began")

    def exit_status(self):
        """1 if something failed, and 2 if nothing did but something was left out."""
        outcomes = {entry["outcome"] for entry in self._tests() + self.of_kind("job")}
        if "failed" in outcomes or not self.of_kind("machine"):
            return 1
        return 2 if outcomes - {"passed", "skipped"} or self.unstarted_tests() else 0

    def write_report(self):
        parts = [self._machine(), self._test_summary(), *self._tables(), self._problems(), self._warnings()]
        report = "\n\n".join(filter(None, parts)) + "\n"
        draft = self.folder / "report.new"
        draft.write_text(report)
        draft.replace(self.folder / "report.txt")
        return report

    def _tests(self):
        tests = {entry["name"]: entry | {"outcome": "did not finish"} for entry in self.of_kind("began")}
        return list((tests | {entry["name"]: entry for entry in self.of_kind("test")}).values())

    def _machine(self):
        return "\n".join(entry["text"] for entry in self.of_kind("machine"))

    def _test_summary(self):
        counts = Counter(entry["outcome"] for entry in self._tests())
        counts += Counter({"not started": self.unstarted_tests()})
        return "Tests: " + (", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none ran") + "."

    def _tables(self):
        tables = defaultdict(lambda: defaultdict(dict))
        for entry in self.of_kind("speed"):
            tables[entry["table"]][entry["row"]][entry["column"]] = entry
        if tables:
            yield f"Each cell: the time, the speed over {BASELINE}, and the share of the memory's bandwidth."
        for title, rows in tables.items():
            [machine] = self.of_kind("machine")
            columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
            lines = [title, _line("", columns)]
            for name, cells in rows.items():
                bases = rows.get(BASELINE, {})
                texts = [_cell(cells.get(column), bases.get(column), machine["bandwidth"]) for column in columns]
                lines.append(_line(name, texts))
            yield "\n".join(lines)

    def _problems(self):
        entries = self.of_kind("job") + sorted(self._tests(), key=lambda entry: entry["outcome"] != "failed")
        problems = [entry for entry in entries if entry["outcome"] not in ("passed", "skipped")]
        problems += [entry for entry in entries if entry["outcome"] == "skipped"]
        return _listed([f"{entry['outcome']}: {entry['name']} {entry.get('why', '')[:300]}" for entry in problems])

    def _warnings(self):
        return _listed([f"warning: {entry['text'][:300]}" for entry in self.of_kind("warning")])


def _append(path, text):
    """In one write, which another process's cannot cut in two."""
    with open(path, "ab", buffering=0) as file:
        file.write(text.encode(errors="replace"))


def _cell(entry, base, bandwidth):
    if entry is None:
        return "-"
    seconds = entry["seconds"]
    text = f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
    text += f" {base['seconds'] / seconds:5.2f}x" if base else "      -"
    return text + (f" {entry['bytes'] / seconds / bandwidth:4.0%}" if entry["bytes"] else "")


def _line(name, cells):
    return f"{name:14}" + "".join(f"{cell:>{_CELL}}" for cell in cells)


def _listed(lines):
    lines = list(dict.fromkeys(line.rstrip() for line in lines))
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more, in results.jsonl"]
    return "\n".join(lines)
