"""Open a page in headless Chromium, with no network, and ask it questions."""

import html
import json
import os
import re
import shutil
import subprocess

_QUIET = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files"),
)


def chromium_command(profile):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on the PATH"
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    return [chromium, *_QUIET, f"--user-data-dir={profile}", *as_root]


def ask(page, function, widths=(1100,), dark=False):
    """What a JavaScript function of (document, window) returns for the page, in a frame of each width.

    The script lives outside the frames, so the page is shown exactly as it was written.
    """
    frames = "".join(f'<iframe src="{page.as_uri()}" width="{n}" height="800"></iframe>' for n in widths)
    (outer := page.with_name("outer.html")).write_text(
        f"""{frames}<pre id="answer"></pre><script>onload = () => answer.textContent = JSON.stringify(
        [...document.querySelectorAll("iframe")].map(f => ({function})(f.contentDocument, f.contentWindow)))
        </script>"""
    )
    scheme = f"--blink-settings=preferredColorScheme={int(not dark)}"
    command = [*chromium_command(page.with_name("profile")), scheme, "--dump-dom", outer.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    return json.loads(html.unescape(re.search(r'<pre id="answer">(.*?)</pre>', shown, re.DOTALL)[1]))
