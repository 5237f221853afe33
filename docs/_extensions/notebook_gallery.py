"""The directive `notebook-gallery`, whose content lists a notebook's file name on each line.

Each card shows the notebook's title, and the first figure of its cell with the tag `thumbnail`.
"""

import base64
from pathlib import Path

import nbformat
from docutils import nodes
from page_execution import CACHE_DIRECTORY, read_cached_notebook, read_notebook
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

THUMBNAIL_DIRECTORY = CACHE_DIRECTORY.parent / "thumbnails"
THUMBNAIL_TAG = "thumbnail"


def find_thumbnail(notebook: nbformat.NotebookNode) -> bytes | None:
    for cell in notebook.cells:
        if THUMBNAIL_TAG in cell.metadata.get("tags", []):
            for output in cell.outputs:
                if "image/png" in output.get("data", {}):
                    return base64.b64decode(output.data["image/png"])
    return None


class NotebookGallery(SphinxDirective):
    has_content = True

    def run(self) -> list[nodes.Node]:
        self.env.note_reread()
        cards = "\n".join(map(self.format_card, self.content))
        entries = "\n".join(self.content)
        return self.parse_text_to_nodes(
            f"::::{{grid}} 1 2 3 3\n:gutter: 3\n\n{cards}\n::::\n\n"
            f":::{{toctree}}\n:hidden:\n\n{entries}\n:::"
        )

    def format_card(self, file_name: str) -> str:
        path = Path(self.env.relfn2path(file_name)[1])
        notebook = read_notebook(path)
        title = notebook.cells[0].source.splitlines()[0].removeprefix("# ")
        options = {"link": path.stem, "link-type": "doc", "class-card": "gallery-card"}
        # A build without execution may have no outputs.
        if executed_notebook := read_cached_notebook(notebook):
            if (image := find_thumbnail(executed_notebook)) is None:
                raise self.error(f"{file_name} has no figure with the tag {THUMBNAIL_TAG!r}.")
            image_path = THUMBNAIL_DIRECTORY / f"{path.stem}.png"
            image_path.parent.mkdir(exist_ok=True)
            image_path.write_bytes(image)
            options["img-top"] = f"/{image_path.relative_to(self.env.srcdir).as_posix()}"
        option_lines = "".join(f":{name}: {value}\n" for name, value in options.items())
        return f":::{{grid-item-card}} {title}\n{option_lines}:::"


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("notebook-gallery", NotebookGallery)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
