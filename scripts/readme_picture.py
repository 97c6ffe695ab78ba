"""Draw the README's picture from the recorded GPT steps: `python -m scripts.readme_picture`."""

from pathlib import Path

import tpumem
from tpucourse import recorded

if __name__ == "__main__":
    labels = ["A GPT step", "With tpumem.unstack"]
    figure = tpumem.plot(recorded("gpt"), recorded("gpt_unstacked"), labels=labels)
    figure.savefig(Path(__file__).parent.parent / "docs" / "images" / "before-after.png", dpi=150)
