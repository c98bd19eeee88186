import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/onnxruntime.md"


def test_the_samples_of_the_page_run_in_order(tmp_path):
    samples = [part.split("```")[0] for part in PAGE.read_text().split("```python\n")[1:]]
    assert samples
    subprocess.run([sys.executable, "-c", "\n".join(samples)], cwd=tmp_path, check=True)
