import ast
import re
import subprocess
import sys
from pathlib import Path


def test_the_first_example_syncs_every_byte_directly(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (tmp_path / "main.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    output = subprocess.check_output([sys.executable, tmp_path / "main.py"], text=True)
    [report] = ast.literal_eval(re.search(r"^\[\{.*", output, re.MULTILINE)[0])
    assert (report["version"], report["bytes"], report["direct_share"]) == (1, 2 * 134_515_008, 1)
