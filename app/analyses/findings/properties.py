"""Which whole-image properties a model's images have, by the names that findings store."""

from gradsight.app.errors import UserError
from gradsight.explain.cues.properties import BAND_PREFIX, PROPERTIES, Property, band_level
from gradsight.models import InputSpec
from gradsight.models.errors import some

_BY_NAME = {each.name: each for each in PROPERTIES}


def properties_for(spec: InputSpec) -> list[Property]:
    """List the properties. Bands have no colours, and have each band's own level in their place."""
    if not spec.has_bands:
        return list(PROPERTIES)
    names = spec.band_names or [str(index) for index in range(spec.channels)]
    general = [each for each in PROPERTIES if not each.needs_colours]
    return [*general, *(band_level(index, name) for index, name in enumerate(names))]


def property_for(name: str, spec: InputSpec) -> Property:
    """Look up a property, or say why this model's images do not have it."""
    known = {each.name: each for each in properties_for(spec)}
    if name in known:
        return known[name]
    if name in _BY_NAME:
        reason = f"{name} is a property of colour photos, and the model takes bands"
    else:
        reason = f"The model has no band for {name[:60]!r}"
    raise UserError(f"{reason}; choose from {some(known, 20)}.")


def described(name: str) -> Property | None:
    """Look up a property's words and amounts, with no model. A band's place is not yet known."""
    if name.startswith(BAND_PREFIX):
        return band_level(0, name.removeprefix(BAND_PREFIX))
    return _BY_NAME.get(name)
