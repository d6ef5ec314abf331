"""One module per command. `cli.main` registers the Typer `app` of every module in this package.

Command names, option names and `--json` keys are public, so each is an explicit string. Slow imports stay
inside the command function to keep `--help` fast.
"""
