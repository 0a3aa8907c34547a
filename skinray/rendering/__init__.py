"""HTML rendering shared by reports and notebooks: the template environment and the view of one result."""

from skinray.rendering.html import encode_data_uri, encode_image_data_uri, render_template
from skinray.rendering.result_view import (
    CaseView,
    DiagnosisLayer,
    ModelView,
    build_case_view,
    load_scored_image,
    render_notebook_html,
)

__all__ = [
    "CaseView",
    "DiagnosisLayer",
    "ModelView",
    "build_case_view",
    "encode_data_uri",
    "encode_image_data_uri",
    "load_scored_image",
    "render_notebook_html",
    "render_template",
]
