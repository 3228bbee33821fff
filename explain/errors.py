"""What `explain` raises and warns."""


class SettingError(ValueError):
    """An unknown method, benchmark or setting, or a value that a setting cannot take."""


class NotApplicableError(ValueError):
    """A method or benchmark that has no meaning on this network or input."""


class ExplanationWarning(UserWarning):
    """A map or score that should not be taken at face value."""
