"""What a tape saved, what it did with it, and why. Nothing else in the tape reads it back."""

from dataclasses import dataclass
from typing import Any

from retape.saved.report.data import Figures, Moves, Resident, Row

__all__ = ["Moves", "Report", "Resident", "Row"]


@dataclass(frozen=True, repr=False)
class Report(Figures):
    """One block of a `Tape`, and the backward passes since it began.

    Printing it gives tables, `rich.print` and notebooks display it, and `to_dict` gives plain data.

    Example:
        ```py
        report = tape.report()
        print(report.by("module"))
        Path("report.html").write_text(report.to_html(), encoding="utf-8")
        ```
    """

    # The renderers load on first use, since `rich` is slow to import.

    def to_html(self) -> str:
        """Return one self-contained page, with a treemap and a timeline."""
        from retape.saved.report import page

        return page.render(self)

    def _repr_html_(self) -> str:
        from retape.saved.report import page

        return page.render_frame(self)

    def __rich__(self) -> Any:
        from retape.saved.report import terminal

        return terminal.render(self)

    def __str__(self) -> str:
        from retape.saved.report import terminal

        return terminal.as_text(self)

    def __repr__(self) -> str:
        return f"<Report: {self.saved_bytes} bytes saved, {self.held_bytes} held>"
