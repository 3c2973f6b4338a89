"""A file per command. Its function's signature gives its flags, and its docstring the help."""
