"""The worked examples for other machines, built as their READMEs say and run where they are meant to run."""

import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import tfkiln

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.very_slow]


def needs(program):
    pytest.importorskip("ziglang")
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def test_a_cortex_m_hears_each_keyword(tmp_path):
    needs("qemu-system-arm")
    done = subprocess.run([sys.executable, EXAMPLES / "keywords/build.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    heard = dict(re.findall(r"^(\w+_\d): (\w+)$", done.stdout + done.stderr, re.MULTILINE))
    assert heard == {clip.stem: clip.stem.partition("_")[0] for clip in EXAMPLES.glob("keywords/clips/*.wav")}


def test_a_browser_names_each_wave(tmp_path):
    browser = [needs("chromium"), "--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    browser += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    browser += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    tfkiln.load(EXAMPLES / "waves/model.keras").convert(tmp_path / "waves", to="c", triple="wasm32-wasi")
    shutil.copy(EXAMPLES / "web/index.html", tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for shape in ("sine", "square", "sawtooth"):
                address = f"http://127.0.0.1:{server.server_port}/?shape={shape}"
                command = [*browser, "--virtual-time-budget=20000", "--dump-dom", address]
                page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
                assert re.search(rf"<output>A {shape} wave, \d+% sure", page), page
        finally:
            server.shutdown()
