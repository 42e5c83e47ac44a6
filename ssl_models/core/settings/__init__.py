"""Settings: how they are declared, and how a command line, a call or a file becomes a config.

- Declarations: `fields` has the tools, and `training`, `data`, `pixels`, `optimizer` and `pretraining` the groups.
- Input: `command_line` reads flags, `keywords` a Python call, and `recipes` and `yaml_files` a file.
- `resolution` lays these over one another. It alone decides which value wins.
- Answers to the user: `help_page`, and `unknown_names` with the table in `original_options`.

Nothing here imports torch, so --help and a mistyped flag are answered at once.
"""
