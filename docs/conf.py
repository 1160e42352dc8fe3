"""How `make docs` builds the manual with Sphinx.

The pages are plain Markdown, so that they also read well in the repository. The site's root is the repository's, so
that the same links to notebooks and results work in both.
"""

import logging
import pkgutil
import re

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.logging import getLogger

import simlens

project = "simlens"
release = simlens.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx_copybutton"]

root_doc = "docs/index"
include_patterns = ["docs/*.md", "notebooks/*.ipynb", "CONTRIBUTING.md", "CHANGELOG.md"]
exclude_patterns = [".*", "build", "runs", "site"]
myst_heading_anchors = 4
myst_enable_extensions = ["deflist"]

nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_timeout = 600
nb_execution_raise_on_error = True
nb_output_stderr = "error"

default_role = "py:obj"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"
python_use_unqualified_type_names = True

html_theme = "furo"
html_title = f"simlens {release}"
html_copy_source = html_show_copyright = html_use_index = html_domain_indices = False
templates_path = ["site_parts"]
html_additional_pages = {"index": "redirect.html"}
html_static_path = ["site_parts/manual.css"]
html_css_files = ["manual.css"]

_EXECUTED = "---\nfile_format: mystnb\n"


def _run_examples(app: Sphinx, page: str, source: list[str]) -> None:
    """On a page that begins with `_EXECUTED`, every block of Python is run, and shows its output."""
    if source[0].startswith(_EXECUTED):
        source[0] = re.sub(r"(?m)^```python$", "```{code-cell} python", source[0])


def _unlink_folders(app: Sphinx, page: str, source: list[str]) -> None:
    """A link to one of the repository's folders, or to its README, has no page to lead to and stays as text."""

    def shown(link: re.Match[str]) -> str:
        target = (app.srcdir / page).parent / link["path"]
        return link["text"] if target.is_dir() or target.resolve() == app.srcdir / "README.md" else link[0]

    source[0] = re.sub(r"\[(?P<text>[^][]+)\]\((?P<path>[\w./-]+)(#[\w-]+)?\)", shown, source[0])


class FrontDoor(SphinxDirective):
    """The docstrings of the names of `import simlens` that live in the given modules or packages."""

    required_arguments, final_argument_whitespace = 1, True

    def run(self) -> list:
        homes, modules = self.arguments[0].split(), simlens._MODULES
        names = dict.fromkeys(name for home in homes for name in modules if modules[name].startswith(home))
        return _parsed(self, "\n".join(map(_entry, names)))


class Settings(SphinxDirective):
    """The fields of the given classes of settings, with their defaults."""

    required_arguments, final_argument_whitespace = 1, True

    def run(self) -> list:
        options = "   :members:\n   :undoc-members:\n   :exclude-members: {}\n"
        entries = []
        for name in self.arguments[0].split():
            kind = pkgutil.resolve_name(name)
            others = [one for one in vars(kind) if one not in kind.__dataclass_fields__]
            entries.append(f".. autoclass:: {name}()\n   :show-inheritance:\n" + options.format(", ".join(others)))
        return _parsed(self, "\n".join(entries))


def _entry(name: str) -> str:
    if not isinstance(getattr(simlens, name), type):
        return f".. autofunction:: simlens.{name}\n"
    return f".. autoclass:: simlens.{name}\n   :members:\n   :undoc-members:\n   :special-members: __call__\n"


def _parsed(directive: SphinxDirective, text: str) -> list:
    """Docstrings are read as reStructuredText, whatever the page is written in."""
    return directive.parse_text_to_nodes(f"```{{eval-rst}}\n{text}\n```")


def _drop_filler(app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]) -> None:
    """Python writes this for each field of a named tuple that has no docstring."""
    if lines and lines[0].startswith("Alias for field number"):
        lines.clear()


def _link_class(app: Sphinx, environment, node, text):
    """A docstring names a class without its module."""
    if node.get("refdomain") == "py" and node["reftarget"][:1].isupper():
        node["refspecific"] = True
        keys = node["refdoc"], app.builder, "class", node["reftarget"], node, text
        return environment.domains["py"].resolve_xref(environment, *keys)
    return None


def _check_reference(app: Sphinx, environment) -> None:
    for name in simlens.__all__:
        if f"simlens.{name}" not in environment.domains["py"].objects:
            getLogger(__name__).warning(f"No section of docs/api.md covers {simlens._MODULES[name]}.{name}")


def setup(app: Sphinx) -> None:
    logging.getLogger("traitlets").setLevel(logging.WARNING)
    app.connect("source-read", _run_examples)
    app.connect("source-read", _unlink_folders)
    app.connect("autodoc-process-docstring", _drop_filler)
    app.connect("missing-reference", _link_class)
    app.add_lexer("csv", TextLexer)
    app.connect("env-check-consistency", _check_reference)
    app.add_directive("front-door", FrontDoor)
    app.add_directive("settings", Settings)
