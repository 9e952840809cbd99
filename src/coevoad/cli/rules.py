"""The commands `rules show`, `rules set` and `rules route`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option, Typer

import coevoad
from coevoad.cli import options
from coevoad.cli.output import print_message

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Print, edit and explain a model's rules.")
_PLACEHOLDER_HELP = "{name} is replaced by the part's name."
_NORMAL_HELP = f"Describes a good part. {_PLACEHOLDER_HELP}"
_ABNORMAL_HELP = f"Describes a defective part. {_PLACEHOLDER_HELP}"
_LIST_HELP = 'Repeatable. The values replace the stored list, and "" clears it.'
_DEFECT_HELP = f"A phrase that names a defect class. {_LIST_HELP}"
_ACCEPT_HELP = f"A phrase that names a mark that sends a part to review instead of failing it. {_LIST_HELP}"
# By routing step. Each completes a sentence that starts with "because".
_ROUTE_REASONS = {
    "edited": "the rules were set manually",
    "same_name": "the source has a part of the same name, {donor}",
    "nearest_name": "the source part with the nearest name is {donor}, at a cosine similarity of {similarity:.2f}",
    "template": "no donor was selected, so the most frequent winning rules are used",
    "shared": "this pair scored best across all source parts",
    "control": "the model has no evolved rules, or its transfer policy is set to the control",
    "default": "no step of the model's transfer policy applied",
}


@app.command("show")
def show_rules(model: options.Model = "default", name: options.Name = None, as_json: options.Json = False) -> None:
    """List the model's rules, or those of one part."""
    if name is not None:
        explain_route(name, None, model, as_json)
        return
    registry = coevoad.load(model).model.rules
    if as_json:
        print(json.dumps(registry.model_dump(mode="json")))
        return
    print(f"Order: edits, then {', '.join(registry.transfer)}")
    edits = [(f"edit for {class_name}", pair) for class_name, pair in registry.edits.items()]
    for label, pair in (*edits, ("shared", registry.shared), *registry.parts.items()):
        if pair:
            print(f"{label}\n  normal:   {pair.normal}\n  abnormal: {pair.abnormal}")
    for class_name, defect_classes in registry.lists.items():
        print(f"lists for {class_name}")
        print(f"  defects:  {', '.join(defect_classes.defects)}\n  accept:   {', '.join(defect_classes.accept)}")


@app.command("set")
def set_rules(
    normal: Annotated[str | None, Option("--normal", metavar="SENTENCE", help=_NORMAL_HELP)] = None,
    abnormal: Annotated[str | None, Option("--abnormal", metavar="SENTENCE", help=_ABNORMAL_HELP)] = None,
    defect_phrases: Annotated[list[str] | None, Option("--defect", metavar="TEXT", help=_DEFECT_HELP)] = None,
    accepted_phrases: Annotated[list[str] | None, Option("--accept", metavar="TEXT", help=_ACCEPT_HELP)] = None,
    name: Annotated[
        str | None, Option("--name", help="The part that the edit applies to. Default: every part.")
    ] = None,
    model: options.Model = "default",
    output_directory: options.EditedModel = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Replace a model's rules, its list of defect classes, or its list of accepted marks."""
    from coevoad.model.serialization import save_edit

    if normal is None and abnormal is None and not defect_phrases and not accepted_phrases:
        raise coevoad.CoevoadError("give at least one of --normal, --abnormal, --defect or --accept")
    defect_phrases, accepted_phrases = _parse_phrase_list(defect_phrases), _parse_phrase_list(accepted_phrases)
    detector = coevoad.load(model)
    edited_model = detector.with_rules(normal, abnormal, name, defects=defect_phrases, accept=accepted_phrases).model
    save_edit(edited_model, model, output_directory, overwrite)
    print_message(f"Saved {output_directory or model}.")
    if edited_model.get_conditions(name) != detector.model.get_conditions(name):
        print_message(
            "Its thresholds were set under the earlier rules: adapt again, or validate them on labeled parts."
        )
    if accepted_phrases:
        print_message("An accepted mark lowers `fail` to `review`. It never makes a part pass.")
        if (thresholds := edited_model.config.thresholds).review == thresholds.fail:
            print_message(
                f"The review and fail thresholds are both {thresholds.fail:g}, so a part with such a mark still fails. "
                "Raise the fail threshold with `coevoad thresholds --fail`."
            )


@app.command("route")
def explain_route(
    positional_name: Annotated[str | None, Argument(metavar="NAME", help="The same as --name.")] = None,
    name: options.Name = None,
    model: options.Model = "default",
    as_json: options.Json = False,
) -> None:
    """Print the rules that are selected for a part's name, and the reason."""
    name = name if positional_name is None else positional_name
    predictor = coevoad.load(model).predictor
    route = predictor.route_rules(name)
    rule = predictor.describe_rules(route, name)
    phrase_lists = predictor.model.rules.get_defect_classes(predictor.model.resolve_part_name(name)).model_dump()
    if as_json:
        print(json.dumps(asdict(rule) | {"similarity": route.similarity} | phrase_lists))
        return
    reason = _ROUTE_REASONS[route.step].format(donor=route.donor, similarity=route.similarity)
    print(f"normal:   {rule.normal}\nabnormal: {rule.abnormal}\nbecause {reason}")
    for list_name, phrases in phrase_lists.items():
        if phrases:
            print(f"{list_name + ':':<10}{', '.join(phrases)}")


def _parse_phrase_list(values: list[str] | None) -> list[str] | None:
    """Return None if the option is absent. Empty strings are dropped, so [""] gives an empty list."""
    return [value for value in values if value] if values else None
