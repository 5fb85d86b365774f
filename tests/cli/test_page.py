"""The HTML report in a real browser."""

import os
import shutil
import subprocess
import sys

import pytest
from support.paths import ROOT

OFFLINE = [f"--disable-{each}" for each in ("gpu", "quic", "background-networking", "component-update", "sync")]
AS_ROOT = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium refuses to start as root with its sandbox.


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_shows_layers_clusters_and_memory(tmp_path):
    page = tmp_path / "page.html"
    command = [sys.executable, "-m", "tfkiln", "inspect", ROOT / "examples/waves/model", "--html", page]
    subprocess.run(command, check=True, capture_output=True)
    browser = ["chromium", "--headless", "--no-first-run", f"--user-data-dir={tmp_path}", *OFFLINE, *AS_ROOT]
    shown = subprocess.run([*browser, "--dump-dom", page.as_uri()], capture_output=True, text=True).stdout
    for part in ("lstm", "On native: 1 cluster, 0 ops on the host", "Live values peak at", "<circle", "<rect"):
        assert part in shown
