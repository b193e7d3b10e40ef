"""The result of a granularity study."""

lazy from matplotlib.figure import Figure

from plants.errors import InputError
from qcontrol.reporting.spreadsheet import encode_csv
from qcontrol.studies.formatting import split_header
from qcontrol.studies.granularity.metrics import GranularityData
from qcontrol.studies.granularity.plots import build_figure_specs
from qcontrol.studies.granularity.report import render_report, render_summary


class GranularityResult(GranularityData):
    """The result of `granularity`. See `GranularityData` for its attributes."""

    def summary(self) -> str:
        """Return the recommendation, and every setting at its largest budget."""
        return render_summary(self)

    def plot(self, kind: str = "cost") -> Figure:
        """Plot "cost" and coverage against buckets, the "policies", or an inventory's "gap"."""
        specs = build_figure_specs(self)
        if kind not in specs:
            raise InputError(f"`kind` must be one of {', '.join(specs)}; got {kind!r}.")
        return specs[kind].create_figure()

    def _build_files(self) -> dict[str, str | bytes]:
        final_rows = [row for setting in self.runs for row in self.build_rows(setting)]
        return {
            "results.csv": encode_csv(*split_header(final_rows)),
            "budgets.csv": encode_csv(*split_header(self.build_all_rows())),
            "report.html": render_report(self),
        }
