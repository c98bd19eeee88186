from support.pages import ROOT, run_samples


def test_the_samples_of_the_page_run_in_order(tmp_path):
    run_samples(ROOT / "docs/onnxruntime.md", tmp_path)
