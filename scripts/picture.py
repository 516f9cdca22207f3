"""Make docs/report.png again. It needs the dev extra and Chromium.

python scripts/picture.py [FILE]
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from configurator.report import REPORT_NAME

SETTINGS = ("model=llama3_70b", "gpus=256", "report=true")
PICTURE = Path(__file__).parent.parent / "docs" / "report.png"
WIDTH = 1400
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    # Without the last flag, its text has coloured fringes that only suit one kind of screen.
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=[*flags, "--disable-lcd-text"]
        )


def save_top(browser: Browser, report: Path, picture: Path) -> None:
    """Save a screenshot of the page, down to the end of its charts."""
    page = browser.new_page(viewport={"width": WIDTH, "height": 900})
    page.goto(report.resolve().as_uri())
    height = page.evaluate("document.querySelector('section').offsetTop - 1")
    png = page.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})
    page.close()
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(picture, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=PICTURE)
    picture = parser.parse_args().file
    if not CHROMIUM:
        sys.exit("There is no chromium on PATH.")
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        command = [sys.executable, "-m", "configurator", *SETTINGS, "out=job"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        save_top(browser, Path(folder, "job", REPORT_NAME), picture)
    print(f"{picture}: {picture.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
