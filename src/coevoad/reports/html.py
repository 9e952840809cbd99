"""Renders self-contained HTML pages. Every value is escaped, so user-supplied text can't inject markup."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(template_name: str, **variables: object) -> str:
    return _get_environment().get_template(template_name).render(**variables)


def format_cell(value: object) -> str:
    """Format a float with three decimals, and None as a dash."""
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


@cache
def _get_environment() -> Environment:
    environment = Environment(loader=PackageLoader("coevoad.reports"), autoescape=True, undefined=StrictUndefined)
    environment.filters["format_cell"] = format_cell
    return environment
