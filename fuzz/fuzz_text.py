"""Fuzz the native text kernels under ASan and UBSan. It needs Clang, whose libFuzzer drives them.

    python fuzz/fuzz_text.py build/fuzz-text --seconds 60            # every subject, one after another
    python fuzz/fuzz_text.py build/fuzz-text examples csv wav        # only these

A subject is one of the functions in tests/support/text_subjects.py. Each becomes a C library, so the generated code is
fuzzed with the kernels. A finding is saved in the subject's folder; give it to the `fuzzer` there to run it again.
"""

import argparse
import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, settings

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.harness import exported
from support.text_subjects import SUBJECTS, Subject

DRIVER = Path(__file__).with_name("text_driver.c")
FLAGS = ["-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-Wno-psabi"]


def build(subject: Subject, folder: Path) -> None:
    library = folder / "subject"
    with exported(subject.function, [np.array([b""], object)], "open") as (_, model, _):
        model().convert(library, to="c", cpu="native")
    # The driver has its own kiln_reserve, so a copy of the sources gives the real one another name.
    renamed = folder / "renamed"
    (renamed / "kiln").mkdir(parents=True, exist_ok=True)
    for source in [*library.glob("subject.[ch]"), *library.glob("kiln/*")]:
        text = source.read_text()
        if source.name == "context.c":
            text = text.replace("kiln_status kiln_reserve(", "kiln_status kiln_reserve_in_arena(")
        (renamed / source.relative_to(library)).write_text(text)
    command = ["clang", *FLAGS, f"-I{renamed}", DRIVER, "-o", folder / "fuzzer", "-pthread", "-lm"]
    subprocess.run(command, cwd=library, check=True)


def write_seeds(subject: Subject, corpus: Path) -> None:
    corpus.mkdir(exist_ok=True)

    @settings(max_examples=50, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(subject.strings)
    def write(data: bytes) -> None:
        (corpus / hashlib.sha256(data).hexdigest()[:16]).write_bytes(data)

    write()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=", ".join(SUBJECTS))
    parser.add_argument("--seconds", type=int, default=60, help="for each subject")
    arguments = parser.parse_args()
    failed = []
    for name in arguments.subjects or SUBJECTS:
        folder = arguments.folder.resolve() / name
        folder.mkdir(parents=True, exist_ok=True)
        build(SUBJECTS[name], folder)
        write_seeds(SUBJECTS[name], folder / "corpus")
        limits = [f"-max_total_time={arguments.seconds}", "-max_len=2048", "-timeout=10"]
        done = subprocess.run(["./fuzzer", *limits, "corpus"], cwd=folder, capture_output=True, errors="replace")
        print(f"{name}: {done.stderr[-12000:] if done.returncode else done.stderr.splitlines()[-1]}", flush=True)
        failed += [name] if done.returncode else []
    print(f"findings in: {', '.join(failed)}" if failed else "no findings")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
