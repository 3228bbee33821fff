"""The documents of a comparison. Another report can import the macros of `sections.html`."""
