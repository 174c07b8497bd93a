"""Starts the `stepfuse` command."""

from stepfuse.api import signals


def main() -> None:
    signals.exit_at_once()  # before the imports, which take a second or more
    from stepfuse.api.cli import commands

    commands.main()


if __name__ == "__main__":
    main()
