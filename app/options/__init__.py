"""Every option of an analysis or a call, declared once. The declarations need no torch.

A declaration is a `TypedDict`, so an editor shows its keys as a call's keywords. The flags, the
HTTP fields and the schemas of `/v1/analyses` are made from it. A caller gives any of the keys, and
`checked` fills in the rest.

fields    how an option is declared
analyses  what may be asked of a model, by any way in
whatif    the same for a what-if
compare   the same for a comparison
repair    the same for a repair
calls     with the files that commands and Python calls add to that
checking  defaults and errors
text      an option as a flag or a form's field
"""
