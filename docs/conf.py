import tuningfit

project = "tuningfit"
author = "the tuningfit developers"
copyright = f"2027, {author}"
release = tuningfit.__version__

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
default_role = "py:obj"
myst_heading_anchors = 2
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
numpydoc_show_class_members = False
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "ignore_pattern": r"__\w+__\.py",
    "download_all_examples": False,
}
html_theme = "pydata_sphinx_theme"
html_title = "tuningfit"
