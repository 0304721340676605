import runpy
from pathlib import Path


def test_the_operators_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_operators.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run: python docs/make_operators.py"
