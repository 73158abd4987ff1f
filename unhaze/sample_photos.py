"""The sample photos. `CREDITS.md` must go wherever they go."""

from pathlib import Path

FOLDER = Path(__file__).with_name("samples")
PHOTOS = sorted(FOLDER.glob("*.jpg"))
CREDITS = FOLDER / "CREDITS.md"
