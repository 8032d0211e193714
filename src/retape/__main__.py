"""Run the command as `python -m retape`."""

from retape.cli import main

raise SystemExit(main())
