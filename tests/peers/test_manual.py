"""The pages of the manual whose examples need timm or torchvision."""

import manual
import pytest
import test_docs

pytest.importorskip("timm")

files = test_docs.files
demo_images = test_docs.demo_images
after_the_demo = test_docs.after_the_demo

# The tutorial downloads a model, so it has a test of its own.
PAGES = [
    page
    for page in manual.PAGES
    if page.name != "tutorial.md" and any(map(manual.needs_peers, manual.blocks(page)))
]


@pytest.mark.filterwarnings("ignore::forebay.errors.ForebayWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_print_what_they_promise(page, files, after_the_demo):
    test_docs.run_examples(page, files, peers=True)
